"""Data-parallel replicas that share experts must run the same graph, or all run eagerly, in every step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ascend_zoo.parallel import Group
from ascend_zoo.runtime.types import Work


class StepShape(NamedTuple):
    rows: int
    tokens: int
    ragged: bool  # some row is not as wide as a decode. Any row that is fits a graph, a prompt's too


def agree(work: Sequence[Work], width: int, replicas: Group) -> StepShape:
    """The largest of the replicas' shapes. The exchange is on the host, so the device is not waited for."""
    counts = [item.count for item in work] or [width]  # an idle replica runs one row of padding
    shape = StepShape(len(counts), sum(counts), any(count != width for count in counts))
    if replicas.size == 1:
        return shape
    largest = torch.tensor(shape)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=replicas.handle)
    return StepShape(*largest.tolist())
