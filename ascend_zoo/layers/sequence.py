"""Sequence parallelism: between a block's matmuls, a rank has only its own rows of the residual stream."""

from typing import NamedTuple

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.parallel import Group
from ascend_zoo.quantization import Activation, Int8, LinearMethod
from ascend_zoo.quantization.dynamic import DynamicLinear, PerToken
from ascend_zoo.quantization.floating import FloatLinear


class Scattered(NamedTuple):
    """This rank's rows of an activation that has `tokens` in all."""

    rows: Activation
    tokens: int
    ranks: Group

    def gather(self) -> Activation:
        if isinstance(self.rows, Tensor):
            return self.ranks.all_gather(self.rows, self.tokens)
        values, scale = self.rows
        scale = None if scale is None else self.ranks.all_gather(scale, self.tokens)
        return Int8(self.ranks.all_gather(values, self.tokens), scale)


class FusedMatmul(NamedTuple):
    """A matmul in one launch with the all-gather before it or the reduce-scatter after it."""

    matrix: kernels.Matrix
    ranks: Group

    @classmethod
    def of(cls, method: LinearMethod, ranks: Group) -> "FusedMatmul | None":
        """None if the layer cannot be fused. The operators take float or dynamic int8, and no bias."""
        if not isinstance(method, FloatLinear | DynamicLinear) or method.bias is not None:
            return None
        if isinstance(method, FloatLinear):
            matrix = kernels.Matrix(method.weight.T, None, method.weight.dtype)
        else:
            matrix = kernels.Matrix(method.weight, method.scale, method.dtype)
        return cls(matrix, ranks) if matrix.fuses(ranks.size) else None

    def operands(self, x: Activation) -> tuple[Tensor, Tensor | None]:
        if isinstance(x, Int8):
            return x
        return (x.contiguous(), None) if self.matrix.scale is None else PerToken()(x)

    def after_gather(self, x: Scattered) -> Tensor:
        return kernels.gather_matmul(*self.operands(x.rows), self.matrix, self.ranks)[: x.tokens]

    def then_scatter(self, x: Activation) -> Tensor:
        values, scale = self.operands(x)
        scale = None if scale is None else self.ranks.padded(scale)
        return kernels.matmul_scatter(self.ranks.padded(values), scale, self.matrix, self.ranks)
