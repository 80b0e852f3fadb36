"""Groups of ranks. In a group of one, every share is the whole and no collective is called."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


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
class Mesh:
    """The groups that this rank belongs to."""

    tp: Group = Group()
