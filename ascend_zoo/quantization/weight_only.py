"""W8A16: y = x @ ((W - weight_offset) * weight_scale).T + bias, with W int8 and x left in 16 bits."""

from collections.abc import Sequence

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.quantization.method import Activation, ExpertsMethod, LinearMethod
from ascend_zoo.quantization.shard import Shard, concat_parts, float_bias, stack


def read_part(part: Shard) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix, its scales, and its offsets, negated since the operators add them."""
    scale = part.channels("weight_scale", 1).to(part.weights.dtype)
    offset = part.channels("weight_offset", 1).to(part.weights.dtype)
    return part.matrix(("I8",)), scale, -offset


class WeightOnlyLinear(LinearMethod):
    def __init__(self, parts: Sequence[Shard]) -> None:
        super().__init__(parts)
        weights = parts[0].weights
        matrix, *values = concat_parts(map(read_part, parts))
        # The vendor advises a transposed weight, and documents NZ only for compiled graphs.
        self.weight = weights.put(matrix.T).T
        self.scale, self.offset = map(weights.put, values)
        self.bias = float_bias(parts, kernels.weight_only_bias_dtype(weights.dtype))

    def __call__(self, x: Activation) -> Tensor:
        assert isinstance(x, Tensor)
        return kernels.weight_only_matmul(x, self.weight, self.scale, self.offset, self.bias)


class WeightOnlyExperts(ExpertsMethod):
    def load(self, layers: Sequence[Sequence[Shard]]) -> list[Tensor]:
        return stack(layers, read_part)

    def __call__(self, rows: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
        def matmul(x: Tensor, matrices: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
            return kernels.grouped_weight_only_matmul(x, matrices, scales, offsets, counts)

        return matmul(kernels.swiglu(matmul(rows, *self.gate_up)), *self.down)
