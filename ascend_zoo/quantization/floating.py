"""FLOAT: weights in the model's type."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.quantization.method import Activation, Expert, ExpertsMethod, LinearMethod, projections
from ascend_zoo.quantization.shard import Shard, Tensors, float_bias, join, side_by_side, stack


class FloatLinear(LinearMethod):
    def __init__(self, parts: Sequence[Shard]) -> None:
        self.weight = kernels.constant(join(parts, (part.matrix() for part in parts), parts[0].weights.dtype))
        self.bias = float_bias(parts)

    def __call__(self, x: Activation) -> Tensor:
        assert isinstance(x, Tensor)
        return kernels.linear(x, self.weight, self.bias)


class FloatExperts(ExpertsMethod):
    takes_int8 = False

    def __init__(self, experts: Sequence[Expert]) -> None:
        def arrange(parts: Iterable[Tensors]) -> Tensors:
            return (side_by_side(parts)[0].to(experts[0].gate.weights.dtype),)

        (self.gate_up,), (self.down,) = (
            stack(layers, lambda part: (part.matrix(),), arrange) for layers in projections(experts)
        )

    def __call__(self, rows: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
        hidden = kernels.swiglu(kernels.grouped_matmul(rows, self.gate_up, counts))
        return kernels.grouped_matmul(hidden, self.down, counts)
