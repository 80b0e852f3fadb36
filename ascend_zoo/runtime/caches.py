"""Allocates the caches that layers declare. The scheduler knows only block ids, so the layout is ours."""

from collections.abc import Sequence

import torch

from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers import Layer, PagedCache


class Caches:
    """Block 0 is never handed out and stays zero: padding rows read it. They write to spare blocks."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.paged = {
            f"{type(layer).__name__}.{name}": cache
            for layer in layers
            for name, cache in layer.find(PagedCache).items()
        }
        self.block_bytes = sum(cache.page_bytes for cache in self.paged.values())
        self.first_spare_slot = 0

    def bytes_for(self, tokens: int) -> int:
        return blocks_for(tokens) * self.block_bytes

    def allocate(self, blocks: int, spare_slots: int, device: torch.device) -> None:
        self.first_spare_slot = blocks * BLOCK_SIZE
        for cache in self.paged.values():
            shape = (blocks + blocks_for(spare_slots), *cache.page_shape)
            cache.pages = torch.zeros(shape, dtype=cache.dtype, device=device)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
