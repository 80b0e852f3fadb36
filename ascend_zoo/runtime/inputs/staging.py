"""A step's inputs: planned on the host, and sent to one fixed device buffer in one copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.runtime.inputs.requests import Request, Requests
from ascend_zoo.runtime.outputs import Pending
from ascend_zoo.runtime.types import ScheduledRequest

ALIGNMENT = 64  # of each tensor in the buffer, in bytes


@dataclass
class Plan:
    """The rows of a step: its requests, decodes first, then any padding. Arrays have one entry per row."""

    ids: list[str]
    requests: list[Request]
    graph_rows: int  # the padded batch size, or 0 for an eager step
    req_index: np.ndarray
    start: np.ndarray  # tokens already cached. Only an upper bound where `speculated`
    count: np.ndarray  # tokens to compute, drafts included
    num_drafts: np.ndarray
    samples: np.ndarray  # whether the row gets a token. An unfinished prefill does not
    speculated: np.ndarray  # whether it has ever had drafts, so that only the device knows its length

    @classmethod
    def of(
        cls,
        scheduled: Sequence[ScheduledRequest],
        requests: Requests,
        padding: Sequence[int] = (),
        graph_rows: int = 0,
    ) -> "Plan":
        """`padding` gives the token count of each padding row."""
        scheduled = sorted(scheduled, key=lambda item: item.count > requests.options.decode_query_len)
        running, rows = [requests.by_id[item.id] for item in scheduled], []
        for item, request in zip(scheduled, running, strict=True):
            start, count, num_drafts = item.start, item.count, item.num_drafts
            samples = start + count - num_drafts >= len(request.tokens)
            rows.append((request.req_index, start, count, num_drafts, samples, request.speculated))
        rows += [(requests.padding_req_index, 0, count, 0, False, False) for count in padding]
        return cls([item.id for item in scheduled], running, graph_rows, *np.array(rows, np.int64).T)

    def exact_start(self) -> np.ndarray:
        """Each row's cached tokens. With drafts this waits for the last step, to learn how many it kept."""
        start = self.start.copy()
        for row, request in enumerate(self.requests):
            if request.speculated and request.last_step:
                pending, last_row = request.last_step
                start[row] = pending.wait().num_computed_tokens[last_row, 0]
        return start

    def note_result(self, pending: Pending) -> Pending:
        """Tell each request where this step's results will be."""
        for row, request in enumerate(self.requests):
            request.note_step(pending, row, had_drafts=bool(self.num_drafts[row]))
        return pending


class Inputs:
    """A step's input tensors, as views of one byte buffer on the host or the device."""

    def __init__(self, buffer: Tensor, rows: int, tokens: int) -> None:
        self.buffer, self.size = buffer, 0
        self.req_index = self.take(torch.int64, rows)
        self.start = self.take(torch.int64, rows)  # -1 where only the device knows it
        self.count = self.take(torch.int64, rows)
        self.num_drafts = self.take(torch.int64, rows)
        self.capacity = self.take(torch.int64, rows)
        self.samples = self.take(torch.bool, rows)
        self.seed = self.take(torch.int64, rows)
        self.top_k = self.take(torch.int64, rows)
        self.temperature, self.top_p, self.min_p, self.repetition_penalty = self.take(torch.float32, 4, rows)
        self.lora_index = self.take(torch.int64, rows)
        self.query_ends = self.take(torch.int32, rows)
        self.token_to_req = self.take(torch.int64, tokens)  # each token's row
        self.offset = self.take(torch.int64, tokens)  # each token's index among its row's new tokens

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """A view of the buffer's next unused bytes."""
        first, length = self.size, math.prod(shape) * dtype.itemsize
        self.size += -(-length // ALIGNMENT) * ALIGNMENT
        return self.buffer[first : first + length].view(dtype).view(shape)

    def exact_start(self, requests: Requests) -> Tensor:
        """On the device: the tokens that each row has cached."""
        return torch.where(self.start < 0, requests.num_computed_tokens[self.req_index], self.start)

    def write(self, plan: Plan, requests: Requests) -> None:
        ends, token_to_req = plan.count.cumsum(), np.repeat(np.arange(len(plan.count)), plan.count)
        for view, values in (
            (self.req_index, plan.req_index),
            (self.start, np.where(plan.speculated, -1, plan.start)),
            (self.count, plan.count),
            (self.num_drafts, plan.num_drafts),
            (self.capacity, requests.capacity[plan.req_index]),
            (self.samples, plan.samples),
            (self.seed, requests.seed[plan.req_index]),
            (self.top_k, requests.top_k[plan.req_index]),
            (self.temperature, requests.temperature[plan.req_index]),
            (self.top_p, requests.top_p[plan.req_index]),
            (self.min_p, requests.min_p[plan.req_index]),
            (self.repetition_penalty, requests.repetition_penalty[plan.req_index]),
            (self.lora_index, requests.lora_index[plan.req_index]),
            (self.query_ends, ends),
            (self.token_to_req, token_to_req),
            (self.offset, np.arange(len(token_to_req)) - (ends - plan.count)[token_to_req]),
        ):
            view.numpy()[...] = values


class InputBuffer:
    """Owns the device buffer. Steps of one shape find their inputs at the same addresses."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        size = self.size(requests.options.max_requests, requests.options.max_tokens)
        self.buffer = torch.zeros(size, dtype=torch.uint8, device=requests.device.torch)

    def size(self, rows: int, tokens: int) -> int:
        """An upper bound on `Inputs.size`, in bytes."""
        return 96 * rows + 16 * tokens + 16 * ALIGNMENT

    def views(self, plan: Plan) -> Inputs:
        return Inputs(self.buffer, len(plan.count), int(plan.count.sum()))

    def send(self, plan: Plan) -> None:
        shape = len(plan.count), int(plan.count.sum())
        host = Inputs(self.requests.device.host_buffer(self.size(*shape), dtype=torch.uint8), *shape)
        host.write(plan, self.requests)
        self.buffer[: host.size].copy_(host.buffer[: host.size], non_blocking=True)
