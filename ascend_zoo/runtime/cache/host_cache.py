"""Keeps blocks in host memory. The scheduler says which block goes to which host block, and when.

All copies run on one stream and through one staging buffer on the device, so they are already in order.
Where every TP rank has the same cache, as under MLA, the host blocks are divided among the ranks. Each rank
stores and loads only its own, and then they exchange what they loaded.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.log import logger
from ascend_zoo.parallel import ALONE, Group
from ascend_zoo.runtime.cache.kv_cache import KVCache, blocks_for
from ascend_zoo.runtime.device import CopyStream, Device, Npu, NpuCopyStream

STAGING_BYTES = 256 << 20


def sharers(caches: KVCache, tp: Group) -> Group:
    """The ranks that share one host copy: all TP ranks if their caches are identical, else only this one."""
    alike = not caches.states and all(cache.spec.replicated for cache in caches.paged.values())
    return tp if alike else ALONE


def slabs(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """(rows, bytes) of each host allocation. Sizes are powers of two, as torch rounds pinned memory up."""
    while rows:
        size = max(1 << (rows * row_bytes).bit_length() - 1, 1 << (row_bytes - 1).bit_length())
        yield size // row_bytes, size
        rows -= size // row_bytes


def host_bytes(caches: KVCache, tp: Group, num_cpu_blocks: int) -> int:
    """What one rank takes of the host's memory."""
    return sum(size for _, size in slabs(sharers(caches, tp).rows_each(num_cpu_blocks), caches.block_bytes))


def staging_rows(caches: KVCache, num_cpu_blocks: int) -> int:
    """How many blocks the staging buffer holds: at most one request of full length."""
    longest = blocks_for(caches.options.max_length, caches.block_size) + caches.num_state_groups
    return max(1, min(num_cpu_blocks, longest, STAGING_BYTES // caches.block_bytes))


def device_bytes(caches: KVCache, num_cpu_blocks: int) -> int:
    """The staging buffer, and as much again as room for the parts that copies and `exchange` allocate."""
    return 2 * staging_rows(caches, num_cpu_blocks) * caches.block_bytes


@dataclass(eq=False)
class Transfer:
    blocks: np.ndarray
    cpu_block_ids: np.ndarray
    began: float = field(default_factory=time.perf_counter)
    size: int = 0  # the bytes that this rank moves
    event: Any = None
    failed: bool = False


class HostCache:
    @torch.inference_mode()
    def __init__(self, caches: KVCache, device: Device, tp: Group, num_cpu_blocks: int) -> None:
        self.caches, self.device = caches, device
        self.stream = NpuCopyStream() if isinstance(device, Npu) else CopyStream()
        self.sharers, block_bytes = sharers(caches, tp), caches.block_bytes
        counts = [rows for rows, _ in slabs(self.sharers.rows_each(num_cpu_blocks), block_bytes)]
        self.slabs = [device.host_buffer(rows, block_bytes, dtype=torch.int8) for rows in counts]
        self.first_rows = np.cumsum([0, *counts[:-1]])  # of each slab
        num_staged = staging_rows(caches, num_cpu_blocks)
        self.staging = torch.empty(num_staged, block_bytes, dtype=torch.int8, device=device.torch)

    def store(self, blocks: np.ndarray, cpu_block_ids: np.ndarray) -> Transfer:
        """Start to copy the blocks to the host, once the steps queued so far have written them."""
        return self.start(Transfer(blocks, cpu_block_ids), self.copy_out)

    def load(self, blocks: np.ndarray, cpu_block_ids: np.ndarray) -> Transfer:
        """Start to copy the blocks to the device. Call `exchange` on the result before any other transfer."""
        return self.start(Transfer(blocks, cpu_block_ids), self.copy_in)

    def is_done(self, transfer: Transfer) -> bool:
        return self.stream.is_done(transfer.event)

    def make_steps_wait(self, transfer: Transfer) -> None:
        """Make later steps wait for the transfer, so that they can safely reuse its blocks."""
        self.stream.make_steps_wait(transfer.event)

    @torch.inference_mode()
    def exchange(self, load: Transfer) -> None:
        """Give all sharers the blocks that each loaded. It runs between steps, like all collectives."""
        if self.sharers.size == 1:
            return
        self.make_steps_wait(load)
        # Ranks that did not load a block read block 0, which is zeros, so an all-reduce gives its bytes.
        sources = np.where(self.is_mine(load.cpu_block_ids), load.blocks, 0)
        for part in self.batches(len(sources)):
            staged = self.staging[: len(sources[part])]
            self.caches.read_blocks(self.device.upload(sources[part]), staged)
            self.sharers.all_reduce(staged.view(torch.int32))
            self.caches.write_blocks(self.device.upload(load.blocks[part]), staged)

    def is_mine(self, cpu_block_ids: np.ndarray) -> np.ndarray:
        return cpu_block_ids % self.sharers.size == self.sharers.rank

    def batches(self, count: int) -> list[slice]:
        return [slice(first, first + len(self.staging)) for first in range(0, count, len(self.staging))]

    def start(self, transfer: Transfer, copy: Callable[[np.ndarray, np.ndarray], None]) -> Transfer:
        order = transfer.cpu_block_ids.argsort()  # neighbours on the host share one copy
        order = order[self.is_mine(transfer.cpu_block_ids[order])]
        blocks, rows = transfer.blocks[order], transfer.cpu_block_ids[order] // self.sharers.size

        @torch.inference_mode()
        def copy_all() -> None:
            try:
                for part in self.batches(len(blocks)):
                    copy(blocks[part], rows[part])
            except RuntimeError:  # such as a lack of memory. The scheduler can do without any transfer
                logger.exception("A copy between the cache and host memory failed")
                transfer.failed = True

        transfer.size, transfer.event = len(blocks) * self.staging.shape[1], self.stream.run(copy_all)
        return transfer

    def copy_out(self, blocks: np.ndarray, rows: np.ndarray) -> None:
        self.caches.read_blocks(self.device.upload(blocks), self.staging[: len(blocks)])
        for staged, host in self.runs(rows):
            host.copy_(staged, non_blocking=True)

    def copy_in(self, blocks: np.ndarray, rows: np.ndarray) -> None:
        for staged, host in self.runs(rows):
            staged.copy_(host, non_blocking=True)
        self.caches.write_blocks(self.device.upload(blocks), self.staging[: len(blocks)])

    def runs(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """For each run of consecutive host rows: its slice of the staging buffer, and its slice of a slab."""
        slab = self.first_rows.searchsorted(rows, "right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(slab) != 0)) + 1
        for first, end in zip([0, *breaks], [*breaks, len(rows)], strict=True):
            row = rows[first] - self.first_rows[slab[first]]
            yield self.staging[first:end], self.slabs[slab[first]][row : row + end - first]
