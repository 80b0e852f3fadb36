"""Pipeline parallelism. Hidden states go to the next stage; the last stage's tokens and drafts go to all.

An earlier stage reads a step's tokens only when it next needs them, so it can start other requests' steps
meanwhile. The two directions use separate groups, since a group runs its transfers in order.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ascend_zoo.parallel import Group
from ascend_zoo.runtime.inputs.staging import Inputs, Plan
from ascend_zoo.runtime.outputs import Pending, Sampled, StepOutput
from ascend_zoo.runtime.runner import Runner
from ascend_zoo.runtime.types import Schedule


class Awaited(NamedTuple):
    plan: Plan
    packed: Tensor  # a `Sampled`
    transfer: Any


class PipelineRunner(Runner):
    def __init__(self, *parts: Any, forth: Group, back: Group) -> None:
        super().__init__(*parts)
        self.forth, self.back, self.is_last = forth, back, forth.rank == forth.size - 1
        self.awaited: deque[Awaited] = deque()
        # HCCL takes its buffers at a group's first use, which must come before memory is measured.
        greeting = torch.zeros(1, device=self.device.torch)
        if forth.rank:
            dist.recv(greeting, group=forth.handle, group_src=forth.rank - 1)
        if not self.is_last:
            dist.send(greeting, group=forth.handle, group_dst=forth.rank + 1)
        dist.broadcast(greeting, group=back.handle, group_src=back.size - 1)

    @torch.inference_mode()
    def update(self, schedule: Schedule) -> None:
        """First read the tokens of any request that now goes on, or gives up its row of the tables."""
        touched = {
            *schedule.finished_req_ids,
            *schedule.preempted_req_ids,
            *(r.id for r in schedule.scheduled),
        }
        while any(
            samples and name in touched
            for plan, _, _ in self.awaited
            for name, samples in zip(plan.ids, plan.samples, strict=False)
        ):
            self.read_oldest()
        super().update(schedule)

    def read_oldest(self) -> None:
        plan, packed, transfer = self.awaited.popleft()
        transfer.wait()
        width, upload = self.options.decode_query_len, self.device.upload
        sampled = Sampled.unpack(packed, width)
        tokens = torch.cat([sampled.token_ids.gather(1, sampled.num_accepted), sampled.draft_token_ids], 1)
        rows = upload(plan.req_index.copy()), upload(plan.samples.astype(bool))
        self.table.advance(*rows, sampled.num_computed_tokens, tokens)
        on_host = Sampled.unpack(self.device.download(packed), width)
        plan.remember(Pending(plan.ids, plan.samples, on_host, self.device.record_event()))

    def prepare(self, plan: Plan, inputs: Inputs, grammars: Mapping[str, np.ndarray]) -> str:
        if (buffer := self.step.intermediate_tensors) is not None:
            dist.recv(
                buffer[: len(inputs.token_to_req)], group=self.forth.handle, group_src=self.forth.rank - 1
            )
        return super().prepare(plan, inputs, grammars)

    def collect(self, output: StepOutput, plan: Plan) -> Pending:
        last = self.back.size - 1
        if self.is_last:
            dist.broadcast(output.packed, group=self.back.handle, group_src=last)
            return super().collect(output, plan)
        dist.send(output.hidden, group=self.forth.handle, group_dst=self.forth.rank + 1)
        packed = output.packed.new_empty(len(plan.count), sum(Sampled.widths(self.options.decode_query_len)))
        transfer = dist.broadcast(packed, group=self.back.handle, group_src=last, async_op=True)
        self.awaited.append(Awaited(plan, packed, transfer))
        if (
            len(self.awaited) > 2 * self.back.size
        ):  # dummy steps and chunks of prompts, which nobody waits for
            self.read_oldest()
        return self.head.collect(output, plan)
