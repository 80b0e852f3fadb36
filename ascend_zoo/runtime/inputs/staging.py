"""A step's inputs: planned on the host, and sent to one fixed device buffer in one copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.runtime.inputs.requests import Request, Requests
from ascend_zoo.runtime.outputs import Pending
from ascend_zoo.runtime.types import Work

ALIGNMENT = 64


@dataclass
class Plan:
    """The rows of a step: its requests, decodes first, then any padding. Arrays have an entry a row."""

    ids: list[str]
    requests: list[Request]
    seat: np.ndarray
    start: np.ndarray  # exact, or an upper bound where `speculated`
    count: np.ndarray
    drafts: np.ndarray
    samples: np.ndarray  # false for an unfinished prefill
    speculated: np.ndarray

    @classmethod
    def of(cls, work: Sequence[Work], table: Requests, padding: Sequence[int] = ()) -> "Plan":
        """`padding` gives the token count of each padding row."""
        work = sorted(work, key=lambda item: item.count > table.options.width)
        requests = [table.by_id[item.id] for item in work]
        rows = [
            (r.seat, w.start, w.count, w.drafts, w.start + w.count - w.drafts >= len(r.tokens), r.speculated)
            for w, r in zip(work, requests, strict=True)
        ]
        rows += [(table.padding_seat, 0, count, 0, False, False) for count in padding]
        return cls([item.id for item in work], requests, *np.array(rows, np.int64).T)

    def true_start(self) -> np.ndarray:
        """On the host. With drafts this waits for the last step, to learn how many were accepted."""
        start = self.start.copy()
        for row, request in enumerate(self.requests):
            if request.speculated and request.latest:
                pending, its_row = request.latest
                start[row] = pending.computed(its_row)
        return start

    def follow(self, pending: Pending) -> Pending:
        """Note in each request where its newest outcome will be found."""
        for row, request in enumerate(self.requests):
            request.latest = pending, row
            request.speculated |= bool(self.drafts[row])
        return pending


class Inputs:
    """Typed views of a byte buffer, on the host or the device. B rows, T tokens."""

    def __init__(self, buffer: Tensor, rows: int, tokens: int) -> None:
        self.buffer, self.size = buffer, 0
        self.seat = self.take(torch.int64, rows)
        self.start = self.take(torch.int64, rows)  # negative: use the device's own count
        self.count = self.take(torch.int64, rows)
        self.drafts = self.take(torch.int64, rows)
        self.capacity = self.take(torch.int64, rows)
        self.samples = self.take(torch.bool, rows)
        self.seed = self.take(torch.int64, rows)
        self.top_k = self.take(torch.int64, rows)
        self.knobs = self.take(torch.float32, 4, rows)
        self.adapter_slot = self.take(torch.int64, rows)
        self.query_ends = self.take(torch.int32, rows)
        self.owner = self.take(torch.int64, tokens)  # each token's row
        self.offset = self.take(torch.int64, tokens)  # and its place there

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        first, length = self.size, math.prod(shape) * dtype.itemsize
        self.size += -(-length // ALIGNMENT) * ALIGNMENT
        return self.buffer[first : first + length].view(dtype).view(shape)

    def true_start(self, table: Requests) -> Tensor:
        """On the device: the tokens that each row has cached."""
        return torch.where(self.start < 0, table.computed[self.seat], self.start)

    def write(self, plan: Plan, table: Requests) -> None:
        ends, owner = plan.count.cumsum(), np.repeat(np.arange(len(plan.count)), plan.count)
        for view, values in (
            (self.seat, plan.seat),
            (self.start, np.where(plan.speculated, -1, plan.start)),
            (self.count, plan.count),
            (self.drafts, plan.drafts),
            (self.capacity, table.capacity[plan.seat]),
            (self.samples, plan.samples),
            (self.seed, table.seed[plan.seat]),
            (self.top_k, table.top_k[plan.seat]),
            (self.knobs, table.knobs[plan.seat].T),
            (self.adapter_slot, table.adapter_slot[plan.seat]),
            (self.query_ends, ends),
            (self.owner, owner),
            (self.offset, np.arange(len(owner)) - (ends - plan.count)[owner]),
        ):
            view.numpy()[...] = values


class Staging:
    """Owns the device buffer. Steps of one shape find their inputs at the same addresses."""

    def __init__(self, table: Requests) -> None:
        self.table = table
        size = self.size(table.options.max_requests, table.options.max_tokens)
        self.buffer = torch.zeros(size, dtype=torch.uint8, device=table.device.torch)

    def size(self, rows: int, tokens: int) -> int:
        """A bound on `Inputs.size`."""
        return 96 * rows + 16 * tokens + 16 * ALIGNMENT

    def views(self, plan: Plan) -> Inputs:
        return Inputs(self.buffer, len(plan.count), int(plan.count.sum()))

    def send(self, plan: Plan) -> None:
        shape = len(plan.count), int(plan.count.sum())
        host = Inputs(self.table.device.host_buffer(self.size(*shape), dtype=torch.uint8), *shape)
        host.write(plan, self.table)
        self.buffer[: host.size].copy_(host.buffer[: host.size], non_blocking=True)
