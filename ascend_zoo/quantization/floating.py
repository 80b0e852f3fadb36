"""FLOAT: weights in the model's type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint.weights import fill
from ascend_zoo.quantization.method import Activation, Expert, ExpertsMethod, LinearMethod
from ascend_zoo.quantization.shard import Shard, float_bias, join


class FloatLinear(LinearMethod):
    def __init__(self, parts: Sequence[Shard]) -> None:
        self.weight = join(parts, (part.matrix() for part in parts), parts[0].weights.dtype)
        self.bias = float_bias(parts)

    def __call__(self, x: Activation) -> Tensor:
        assert isinstance(x, Tensor)
        return kernels.linear(x, self.weight, self.bias)


class FloatExperts(ExpertsMethod):
    takes_int8 = False

    def __init__(self, experts: Sequence[Expert]) -> None:
        first = experts[0].gate
        weights = first.weights
        self.gate_up = weights.empty(len(experts), first.width, 2 * first.height, dtype=weights.dtype)
        self.down = weights.empty(len(experts), first.height, first.width, dtype=weights.dtype)
        for number, (gate, up, down) in enumerate(experts):
            gate_up, last = [gate.matrix(), up.matrix()], down.matrix()
            if not last.is_meta:  # joining shape-only tensors is slow, and a model has 15,000 experts
                fill(self.gate_up[number], torch.cat(gate_up).T)
                fill(self.down[number], last.T)

    def __call__(self, rows: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
        hidden = kernels.swiglu(kernels.grouped_matmul(rows, self.gate_up, counts))
        return kernels.grouped_matmul(hidden, self.down, counts)
