"""Layers declare the caches that they need. The runtime allocates them, and hands each its memory."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ascend_zoo.checkpoint import Weights
from ascend_zoo.kernels.limits import BLOCK_SIZE
from ascend_zoo.layers.base import Layer


class CacheSpec(NamedTuple):
    """Caches of one kind page alike. A "full" one has a row a token, and a "state" one a row a request."""

    kind: Literal["full", "state"]
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    replicated: bool = False  # every TP rank holds the same values

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


class PagedCache(Layer):
    """`heads` rows of `size` values for each token. Several heads are split over the ranks."""

    spec: CacheSpec
    pages: Tensor  # [blocks, BLOCK_SIZE, this rank's heads, size]

    def __init__(self, heads: int, size: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.heads, self.size, self.dtype = heads, size, dtype

    def load(self, weights: Weights) -> None:
        heads = weights.mesh.tp.share(self.heads)
        row = heads.stop - heads.start, self.size
        self.spec = CacheSpec("full", row, self.dtype or weights.dtype, replicated=self.heads == 1)

    def bind(self, memory: Tensor) -> None:
        pages = len(memory.flatten()) * memory.itemsize // (BLOCK_SIZE * self.spec.row_bytes)
        self.register_runtime_tensors(
            pages=memory.view(self.spec.dtype).view(pages, BLOCK_SIZE, *self.spec.row_shape)
        )


class StateCache(Layer):
    """A recurrent state: a matrix for each head, and the last inputs of a convolution.

    A subclass sets the two shapes and the convolution's type in `load`. All states of a model must be alike.
    """

    matrix_shape: tuple[int, ...]
    tail_shape: tuple[int, int]  # tokens, channels
    dtype: torch.dtype
    matrices: Tensor  # [states, *matrix_shape]
    tails: Tensor  # [states, *tail_shape]

    def specs(self, matrix_dtype: torch.dtype) -> tuple[CacheSpec, CacheSpec]:
        return CacheSpec("state", self.matrix_shape, matrix_dtype), CacheSpec(
            "state", self.tail_shape, self.dtype
        )

    def bind(self, group: int, matrices: Tensor, tails: Tensor) -> None:
        """`group` is this layer's row in the tensors of `Batch.states`."""
        self.group = group
        self.register_runtime_tensors(matrices=matrices, tails=tails)
