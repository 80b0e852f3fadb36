"""W8A8: q = round(x / input_scale + input_offset); y = (q @ W.T + quant_bias) * deq_scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.quantization.method import Activation, Int8, LinearMethod
from ascend_zoo.quantization.shard import Shard


@dataclass(frozen=True)
class PerTensor:
    scale: kernels.StaticScale

    def __call__(self, x: Tensor) -> Int8:
        return Int8(kernels.quantize_static(x, self.scale), None)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Int8, Tensor]:
        values, total = kernels.add_rms_norm_quant(x, residual, weight, bias, self.scale, eps)
        return Int8(values, None), total


def read_deq_scale(part: Shard) -> Tensor:
    scale = part.channels("deq_scale", types=("F32", "I64"))
    if scale.dtype == torch.int64:  # fp16 models keep the float's bits in the low word
        scale = scale.to(torch.int32).view(torch.float32)
    part.weights.require(scale.isfinite(), "deq_scale", "finite")
    return scale


class StaticLinear(LinearMethod):
    quantizer: PerTensor

    def __init__(self, parts: Sequence[Shard]) -> None:
        first, weights = parts[0], parts[0].weights
        self.dtype = weights.dtype
        scale = kernels.StaticScale.of(*self.input_key(first), first.width, self.dtype, weights.device)
        self.quantizer = PerTensor(scale)
        self.weight = kernels.to_nz(weights.put(torch.cat([part.matrix(("I8",)) for part in parts]).T))
        deq_scale = torch.cat([read_deq_scale(part) for part in parts])
        self.scale = weights.put(kernels.matmul_scale(deq_scale, self.dtype, per_token=False))
        self.bias = weights.put(torch.cat([part.addend("quant_bias", ("I32",)) for part in parts]))
        for part in parts:
            for folded in ("weight_scale", "weight_offset", "bias"):  # into deq_scale and quant_bias
                part.weights.skip(folded)

    @staticmethod
    def input_key(part: Shard) -> tuple[float, float]:
        scale, offset = part.weights.read("input_scale", 1), part.weights.read("input_offset", 1)
        part.weights.require(scale.isfinite() & (scale > 0), "input_scale", "finite and positive")
        part.weights.require(offset.isfinite(), "input_offset", "finite")
        return (1.0, 0.0) if scale.is_meta else (float(scale), float(offset))

    def __call__(self, x: Activation) -> Tensor:
        values, _ = x if isinstance(x, Int8) else self.quantizer(x)
        return kernels.int8_matmul(values, self.weight, self.scale, bias=self.bias, dtype=self.dtype)
