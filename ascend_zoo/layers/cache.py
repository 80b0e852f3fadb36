"""Layers declare the caches that they need; the runtime allocates them."""

import math

import torch
from torch import Tensor

from ascend_zoo.checkpoint import Weights
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers.base import Layer


class PagedCache(Layer):
    """`heads` rows of `size` values for each token. Several heads are split over the ranks."""

    pages: Tensor  # [blocks, BLOCK_SIZE, this rank's heads, size]

    def __init__(self, heads: int, size: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.heads, self.size, self.own_dtype = heads, size, dtype

    def load(self, weights: Weights) -> None:
        heads = weights.mesh.tp.share(self.heads)
        self.page_shape = (BLOCK_SIZE, heads.stop - heads.start, self.size)
        self.dtype = self.own_dtype or weights.dtype

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize


class StateCache(Layer):
    """A recurrent state: a matrix for each head, and the last inputs of a convolution.

    A subclass sets the shapes and the tails' type in `load`. All the states of a model must be alike.
    """

    matrix_shape: tuple[int, ...]
    tail_shape: tuple[int, int]  # tokens, channels
    dtype: torch.dtype

    group: int  # which of a request's state slots is this layer's
    matrices: Tensor  # [slots, *matrix_shape]
    tails: Tensor  # [slots, *tail_shape]
