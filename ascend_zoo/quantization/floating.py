"""FLOAT: weights in the model's type."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.quantization.method import Activation, ExpertsMethod, LinearMethod
from ascend_zoo.quantization.shard import Shard, Tensors, concat_parts, float_bias, join, stack


class FloatLinear(LinearMethod):
    def __init__(self, parts: Sequence[Shard]) -> None:
        super().__init__(parts)
        first = parts[0]
        self.weight = kernels.constant(join(parts, Shard.matrix, first.width, dtype=first.weights.dtype))
        self.bias = float_bias(parts)

    def __call__(self, x: Activation) -> Tensor:
        assert isinstance(x, Tensor)
        return kernels.linear(x, self.weight, self.bias)


class FloatExperts(ExpertsMethod):
    def load(self, layers: Sequence[Sequence[Shard]]) -> list[Tensor]:
        return stack(layers, lambda part: (part.matrix(),), self.arrange)

    def arrange(self, parts: Iterable[Tensors]) -> Tensors:
        return (concat_parts(parts)[0].to(self.dtype),)

    def __call__(self, rows: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
        (gate_up,), (down,) = self.gate_up, self.down
        hidden = kernels.swiglu(kernels.grouped_matmul(rows, gate_up, counts))
        return kernels.grouped_matmul(hidden, down, counts)
