"""Reads and writes the scheduler's blocks as rows of bytes, whatever they hold and however it is laid out."""

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.runtime.caches import Caches


class Blocks:
    """A row has `Caches.block_bytes` bytes: all the memory under one id, of every layer, drafts included.

    It makes sense to a rank with the same model and share of it, and the same `ops.nz_caches`.
    """

    def __init__(self, caches: Caches) -> None:
        self.pools = list(dict.fromkeys(caches.page_pools + caches.state_pools))  # states lie over pages
        self.widths = [pool.shape[1] for pool in self.pools]

    def read(self, blocks: Tensor, rows: Tensor) -> None:
        """Fill int8 rows [N, bytes] from blocks [N]. It allocates only one pool's part at a time."""
        for pool, part in zip(self.pools, rows.split(self.widths, 1), strict=True):
            part.copy_(pool.index_select(0, blocks))

    def write(self, blocks: Tensor, rows: Tensor) -> None:
        """The blocks must be distinct."""
        for pool, part in zip(self.pools, rows.split(self.widths, 1), strict=True):
            kernels.write_rows(pool, part, blocks)
