"""Norms. Smoothing for W8A8 may give an RMS norm a bias that the architecture lacks."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.lora import TrainedNorm, takes_adapters
from ascend_zoo.parallel import ALONE
from ascend_zoo.quantization import Activation, Quantizer


class Norm(Layer):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.size, self.eps = size, eps


class RMSNorm(Norm):
    offset: ClassVar[int] = 0  # is added to the stored weight
    adds_residual: ClassVar[bool] = False
    sequence_parallel: ClassVar[bool] = False  # under sequence parallelism, it sees only this rank's tokens

    def load(self, weights: Weights) -> None:
        weight = weights.read("weight", self.size)
        # offset + weight stays in float32, except for the operators that add a residual: they refuse it.
        exact = self.offset and not self.adds_residual
        self.weight = weights.put(self.offset + weight.float(), torch.float32 if exact else weights.dtype)
        self.bias = weights.load("bias", self.size) if weights.adds("bias") else None
        ranks = weights.mesh.sequence if self.sequence_parallel else ALONE
        self.lora = (
            TrainedNorm(weights, self.size, self.eps, self.offset, ranks) if takes_adapters(weights) else None
        )

    def finish(self, x: Tensor, normed: Tensor) -> Tensor:
        normed = self.lora(x, normed) if self.lora else normed
        return normed if self.bias is None else normed + self.bias

    def forward(self, x: Tensor) -> Tensor:
        """x / sqrt(mean(x²) + eps) * weight"""
        return self.finish(x, kernels.rms_norm(x, self.weight, self.eps))


class AddRMSNorm(RMSNorm):
    """Adds to the residual stream and norms it. The same launch may quantize for the next layer."""

    adds_residual = sequence_parallel = True
    fused_quantizer: Quantizer | None = None

    def quantize_for(self, consumer: Layer) -> None:
        self.fused_quantizer = None if self.lora else consumer.quantizer()

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Activation, Tensor]:  # type: ignore[override]
        """norm(x + residual), and x + residual. The first layer has no residual yet."""
        if residual is None:
            return super().forward(x), x
        if self.fused_quantizer is not None:
            return self.fused_quantizer.add_norm(x, residual, self.weight, self.bias, self.eps)
        normed, residual = kernels.add_rms_norm(x, residual, self.weight, self.eps)
        return self.finish(residual, normed), residual


class LayerNorm(Norm):
    def load(self, weights: Weights) -> None:
        self.weight, self.bias = weights.load("weight", self.size), weights.load("bias", self.size)

    def forward(self, x: Tensor) -> Tensor:
        """(x - mean) / sqrt(variance + eps) * weight + bias"""
        return F.layer_norm(x, (self.size,), self.weight, self.bias, self.eps)
