"""Layers declare the caches that they need; the runtime allocates them."""

import math

from torch import Tensor

from ascend_zoo.checkpoint import Weights
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers.base import Layer


class PagedCache(Layer):
    """`heads` rows of `size` values for each token. Several heads are split over the ranks."""

    pages: Tensor  # [blocks, BLOCK_SIZE, this rank's heads, size]

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        self.heads, self.size = heads, size

    def load(self, weights: Weights) -> None:
        heads = weights.mesh.tp.share(self.heads)
        self.page_shape, self.dtype = (BLOCK_SIZE, heads.stop - heads.start, self.size), weights.dtype

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize
