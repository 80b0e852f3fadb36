"""Data-parallel replicas that share experts must run the same graph, or all run eagerly, in every step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ascend_zoo.parallel import Group
from ascend_zoo.runtime.types import Work

ALONE = Group()


class StepShape(NamedTuple):
    rows: int
    tokens: int
    ragged: bool  # some row is not as wide as a decode. Any row that is fits a graph, a prompt's too

    @classmethod
    def of(cls, work: Sequence[Work], width: int) -> "StepShape":
        """An idle replica runs one row of padding."""
        counts = [item.count for item in work] or [width]
        return cls(len(counts), sum(counts), any(count != width for count in counts))


def agree(shape: StepShape, replicas: Group) -> StepShape:
    """The largest of the replicas' shapes. The exchange is on the host, so the device is not waited for."""
    if replicas.size == 1:
        return shape
    largest = torch.tensor(shape)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=replicas.handle)
    return StepShape(*largest.tolist())
