"""Groups of ranks. In a group of one, every share is the whole and no collective is called."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch.distributed as dist
from torch import Tensor

AXES = {"tp": (2,), "dp": (0,), "ep": (0, 2), "pp": (1,)}


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None

    def share(self, length: int, unit: int = 1) -> slice:
        """This rank's run of whole units, such as heads. Ranks that outnumber the units repeat them."""
        units = length // unit
        if units % self.size and self.size % units:
            raise ValueError(
                f"{units} heads or channels do not split over {self.size} ranks; "
                f"choose a --tensor-parallel-size that divides {units}"
            )
        first = self.rank * units // self.size
        return slice(first * unit, (first + max(units // self.size, 1)) * unit)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[rows, ...] on each rank to [ranks * rows, ...]."""
        if self.size == 1:
            return x
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather_single(gathered, x.contiguous(), group=self.handle)
        return gathered


@dataclass(frozen=True)
class Layout:
    """How a model is spread over ranks, which are numbered by replica, then stage, then TP rank."""

    tp: int = 1
    dp: int = 1  # replicas that share their experts, and so step together
    pp: int = 1
    expert_parallel: bool = False
    sequence_parallel: bool = False
    hardware: Literal["a2", "a3"] = "a2"
    stage_layers: tuple[int, ...] = ()  # how many layers each stage has, if there are several

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.tp


@dataclass(frozen=True)
class Mesh:
    """The groups that this rank belongs to."""

    layout: Layout = Layout()
    tp: Group = Group()
    dp: Group = Group()
    ep: Group = Group()  # all ranks of this stage, DP x TP: they hold one copy of the experts
    pp: Group = Group()

    @classmethod
    def of(cls, layout: Layout, rank: int = 0, backend: str | None = None) -> "Mesh":
        """Every rank must call this together. Without a backend it gives one rank's view, for planning."""
        groups = {name: join(layout, axes, rank, backend) for name, axes in AXES.items()}
        return cls(layout, **groups)

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    def stage(self, depth: int) -> range:
        """The numbers of this stage's layers."""
        counts = self.layout.stage_layers or (depth,)
        return range(sum(counts[: self.pp.rank]), sum(counts[: self.pp.rank + 1]))


def join(layout: Layout, axes: tuple[int, ...], rank: int, backend: str | None) -> Group:
    """A new group of the ranks that differ from this one only along `axes` of [dp, pp, tp]."""
    grid = np.arange(layout.ranks).reshape(layout.dp, layout.pp, layout.tp)
    size = math.prod(grid.shape[axis] for axis in axes)
    groups = np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
    mine = next(ranks for ranks in groups if rank in ranks)
    handle = dist.new_subgroups_by_enumeration(groups, backend=backend)[0] if backend and size > 1 else None
    return Group(mine.index(rank), size, handle)
