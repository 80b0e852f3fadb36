"""Allocates the caches that layers declare. The scheduler knows only block ids, so the layout is ours.

Recurrent states share the paged caches' memory. A block id belongs to one cache group at a time: the paged
group, or one of the state groups. So the i-th state of every group lies over the i-th paged cache, and a
block holds as many tokens as make a page the size of a state. Both views are contiguous.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers import Layer, PagedCache, StateCache
from ascend_zoo.runtime.types import Options

MOST_VALUES = 1 << 32  # in one cache. Some CANN releases hold an offset into it in 32 bits


class Caches:
    """Block 0 is never handed out and stays zero: padding rows read it. They write to spare blocks."""

    def __init__(self, layers: Sequence[Layer], options: Options) -> None:
        self.options = options
        self.paged = {
            f"{type(layer).__name__}.{name}": cache
            for layer in layers
            for name, cache in layer.find(PagedCache).items()
        }
        self.states = [state for layer in layers for state in layer.find(StateCache).values()]
        self.block_size = BLOCK_SIZE  # the tokens in one of the scheduler's blocks
        self.groups = 0  # of states
        self.stride = 0  # the states that a block has room for. Only the first is used
        self.hosts: list[PagedCache] = []  # the caches that states lie over
        self.matrix_bytes = self.tail_bytes = 0  # of one layer, in a block
        if self.states:
            self.overlay()
        pages = sum(cache.page_bytes for cache in self.paged.values())
        self.block_bytes = pages * self.block_size // BLOCK_SIZE + len(self.hosts) * self.tail_bytes
        self.first_spare_slot = self.first_spare_state = 0
        # The memory as [blocks, bytes]: of the paged caches, and of whatever holds a part of a state.
        self.page_pools: list[Tensor] = []
        self.state_pools: list[Tensor] = []

    def overlay(self) -> None:
        state, page = self.states[0], next(iter(self.paged.values())).page_bytes
        matrix = math.prod(state.matrix_shape) * self.options.state_dtype.itemsize
        self.matrix_bytes = math.lcm(matrix, page)
        self.block_size, self.stride = BLOCK_SIZE * self.matrix_bytes // page, self.matrix_bytes // matrix
        self.tail_bytes = self.stride * math.prod(state.tail_shape) * state.dtype.itemsize
        alike = [cache for cache in self.paged.values() if cache.page_bytes == page]
        self.groups = math.ceil(len(self.states) / len(alike))
        self.hosts = alike[: math.ceil(len(self.states) / self.groups)]

    def bytes_for(self, tokens: int) -> int:
        """For one request. It keeps a state for each token under test, and one for the prefix cache."""
        states = self.groups * (self.options.width + self.options.prefix_caching)
        return (blocks_for(tokens, self.block_size) + states) * self.block_bytes

    def spare_bytes(self, spare_slots: int) -> int:
        states = self.options.max_requests * len(self.hosts) * (self.matrix_bytes + self.tail_bytes)
        return blocks_for(spare_slots, self.block_size) * self.block_bytes + states

    @property
    def fewest_blocks(self) -> int:
        """The delta rule's operator wants no fewer states than tokens, in the largest graph too."""
        return self.options.max_requests * self.options.drafts if self.states else 0

    def most_blocks(self, spare_slots: int) -> int:
        """How many the scheduler can have before some layer's cache reaches MOST_VALUES."""
        page = max(math.prod(cache.page_shape) for cache in self.paged.values())
        return (MOST_VALUES - 1) // (page * self.block_size // BLOCK_SIZE) - blocks_for(
            spare_slots, self.block_size
        )

    def allocate(self, blocks: int, spare_slots: int, device: torch.device) -> None:
        """After the scheduler's blocks come the spare slots, and then a spare state for each row."""
        if device.type != "meta" and blocks > (most := self.most_blocks(spare_slots)):
            raise ValueError(
                f"Attention may misread a cache of {blocks} blocks; lower --num-gpu-blocks-override to {most}"
            )
        self.page_pools, self.state_pools = [], []
        self.first_spare_slot, pages = blocks * self.block_size, self.block_size // BLOCK_SIZE
        self.first_spare_state = blocks = blocks + blocks_for(spare_slots, self.block_size)
        with_states = blocks and max(blocks, self.fewest_blocks) + self.options.max_requests
        for cache in self.paged.values():
            count = with_states if cache in self.hosts else blocks
            pool = torch.zeros(count, pages * cache.page_bytes, dtype=torch.int8, device=device)
            cache.pages = pool[:blocks].view(cache.dtype).view(blocks * pages, *cache.page_shape)
            self.page_pools.append(pool)
            if cache in self.hosts:
                self.lay_states(pool, self.states[self.hosts.index(cache) * self.groups :][: self.groups])

    def lay_states(self, pool: Tensor, sharers: Sequence[StateCache]) -> None:
        tails, slots = pool.new_zeros(len(pool), self.tail_bytes), len(pool) * self.stride
        self.state_pools += [pool, tails]
        for group, state in enumerate(sharers):
            state.group, state.tails = group, tails.view(state.dtype).view(slots, *state.tail_shape)
            state.matrices = pool.view(self.options.state_dtype).view(slots, *state.matrix_shape)


def blocks_for(tokens: int, block_size: int = BLOCK_SIZE) -> int:
    return -(-tokens // block_size)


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
