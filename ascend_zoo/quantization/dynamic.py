"""W8A8_DYNAMIC: int8 weights with a scale a channel, int8 activations with a scale a token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint.weights import fill
from ascend_zoo.quantization.method import Activation, Expert, ExpertsMethod, Int8, LinearMethod
from ascend_zoo.quantization.shard import Shard, float_bias


@dataclass(frozen=True)
class PerToken:
    def __call__(self, x: Tensor) -> Int8:
        return Int8(*kernels.quantize_dynamic(x))

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Int8, Tensor]:
        values, scale, total = kernels.add_rms_norm_dynamic_quant(x, residual, weight, bias, eps)
        return Int8(values, scale), total


def read_int8(part: Shard) -> tuple[Tensor, Tensor]:
    """An int8 matrix [height, width] and its scales [height]: stored ones, or made from FP8."""
    if part.weights.format.fp8_block:
        return round_rows(part.matrix())
    scale = part.channels("weight_scale", 1)
    offset = part.channels("weight_offset", 1)
    if not scale.is_meta:
        part.weights.require(scale.isfinite(), "weight_scale", "finite")
        part.weights.require(offset == 0, "weight_offset", "zero")
    return part.matrix(("I8",)), scale


def round_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.is_meta:  # arithmetic on 45,000 shape-only experts would take a minute
        return matrix, matrix[:, 0]
    matrix = matrix.float()
    scale = torch.maximum(matrix.amax(1), -matrix.amin(1)).clamp_(min=1e-12) / 127
    return matrix.div_(scale[:, None]).round_().to(torch.int8), scale


def fill_int8(matrix: Tensor, scale: Tensor, parts: Sequence[Shard]) -> None:
    """Write parts side by side into `matrix` [inputs, outputs] and `scale` [outputs]."""
    matrices, scales = zip(*map(read_int8, parts), strict=True)
    if not matrix.is_meta:
        fill(matrix, torch.cat(matrices).T)
        fill(scale, torch.cat(scales))


def load_int8(parts: Sequence[Shard]) -> tuple[Tensor, Tensor]:
    """The parts as one NZ matrix [inputs, outputs] with float32 scales, on the device."""
    weights, outputs = parts[0].weights, sum(part.height for part in parts)
    matrix = weights.empty(parts[0].width, outputs, dtype=torch.int8)
    scale = weights.empty(outputs, dtype=torch.float32)
    fill_int8(matrix, scale, parts)
    return kernels.to_nz(matrix), scale


class DynamicLinear(LinearMethod):
    quantizer = PerToken()

    def __init__(self, parts: Sequence[Shard]) -> None:
        self.dtype = parts[0].weights.dtype
        self.weight, scale = load_int8(parts)
        self.scale = kernels.matmul_scale(scale, self.dtype, per_token=True)
        self.bias = float_bias(parts)

    def __call__(self, x: Activation) -> Tensor:
        values, scale = x if isinstance(x, Int8) else PerToken()(x)
        return kernels.int8_matmul(
            values, self.weight, self.scale, token_scale=scale, bias=self.bias, dtype=self.dtype
        )

    def swiglu(self, gate_up: Tensor) -> Activation:
        return Int8(*kernels.swiglu_quant(gate_up))


class DynamicExperts(ExpertsMethod):
    takes_int8 = True

    def __init__(self, experts: Sequence[Expert]) -> None:
        self.dtype = experts[0].gate.weights.dtype
        self.gate_up, self.gate_up_scale = self.stack([(gate, up) for gate, up, _ in experts])
        self.down, down_scale = self.stack([(down,) for _, _, down in experts])
        self.down_scale = kernels.grouped_scale(down_scale, self.dtype)

    @staticmethod
    def stack(layers: Sequence[Sequence[Shard]]) -> tuple[Tensor, Tensor]:
        first, outputs = layers[0][0], sum(part.height for part in layers[0])
        matrices = first.weights.empty(len(layers), first.width, outputs, dtype=torch.int8)
        scales = first.weights.empty(len(layers), outputs, dtype=torch.float32)
        for matrix, scale, parts in zip(matrices, scales, layers, strict=True):
            fill_int8(matrix, scale, parts)
        return kernels.to_nz(matrices), scales

    def __call__(self, rows: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
        assert scale is not None
        hidden, scale = kernels.grouped_int8_swiglu(
            rows, scale, self.gate_up, self.gate_up_scale, counts, dtype=self.dtype
        )
        return kernels.grouped_int8_matmul(
            hidden, scale, self.down, self.down_scale, counts, dtype=self.dtype
        )
