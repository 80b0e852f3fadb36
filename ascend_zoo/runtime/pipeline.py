"""A pipeline stage. Hidden states go forth; the last stage's tokens and drafts come back to all.

An earlier stage takes in a step's outcome only when it next needs it, so it starts other requests'
steps meanwhile. The two directions use separate groups, since a group runs its transfers in order.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ascend_zoo.parallel import Group
from ascend_zoo.runtime.heads.sampler import Pick
from ascend_zoo.runtime.inputs.staging import Inputs, Plan
from ascend_zoo.runtime.outputs import Pending
from ascend_zoo.runtime.runner import Runner
from ascend_zoo.runtime.step import Outputs
from ascend_zoo.runtime.types import Schedule


class Awaited(NamedTuple):
    plan: Plan
    record: Tensor  # as in step.Outputs
    transfer: Any


class Stage(Runner):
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
        """Settle the steps that sampled for a request which now goes on, or gives up its seat."""
        touched = {*schedule.departures, *schedule.preempted, *(work.id for work in schedule.work)}
        while any(
            samples and name in touched
            for plan, _, _ in self.awaited
            for name, samples in zip(plan.ids, plan.samples, strict=False)
        ):
            self.settle()
        super().update(schedule)

    def settle(self) -> None:
        plan, record, transfer = self.awaited.popleft()
        transfer.wait()
        width = self.options.width
        accepted, computed, sampled, drafts = record.split([1, 1, width, width - 1], 1)
        seats, samples = self.device.upload(plan.seat.copy()), self.device.upload(plan.samples.astype(bool))
        self.table.computed[seats] = computed[:, 0]
        positions = computed + torch.arange(width, device=record.device)
        self.table.append(seats, samples, positions, torch.cat([sampled.gather(1, accepted), drafts], 1))
        plan.follow(Pending(plan.ids, plan.samples, width, self.device.download(record), self.device.mark()))

    def prepare(self, plan: Plan, inputs: Inputs, grammars: Mapping[str, np.ndarray]) -> Pick:
        if self.step.received is not None:
            received = self.step.received[: len(inputs.owner)]
            dist.recv(received, group=self.forth.handle, group_src=self.forth.rank - 1)
        return super().prepare(plan, inputs, grammars) if self.is_last else "greedy"

    def fetch(self, plan: Plan, outputs: Outputs, graph_rows: int) -> Pending:
        last, width = self.back.size - 1, self.options.width
        if self.is_last:
            dist.broadcast(outputs.record, group=self.back.handle, group_src=last)
            return super().fetch(plan, outputs, graph_rows)
        dist.send(outputs.hidden, group=self.forth.handle, group_dst=self.forth.rank + 1)
        record = self.table.computed.new_empty(len(plan.seat), 2 * width + 1)
        transfer = dist.broadcast(record, group=self.back.handle, group_src=last, async_op=True)
        self.awaited.append(Awaited(plan, record, transfer))
        if len(self.awaited) > 2 * self.back.size:  # dummy steps and prompts' chunks, long since done
            self.settle()
        return Pending([], plan.samples, width, np.empty((0, 2)), self.device.mark(), graph_rows)
