"""Norms. Smoothing for W8A8 may give an RMS norm a bias that the architecture lacks."""

import torch.nn.functional as F
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.quantization import Activation, Quantizer


class Norm(Layer):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.size, self.eps = size, eps

    def load(self, weights: Weights) -> None:
        self.weight = weights.load("weight", self.size)
        self.bias = weights.load("bias", self.size) if weights.adds("bias") else None

    def add_bias(self, normed: Tensor) -> Tensor:
        return normed if self.bias is None else normed + self.bias


class RMSNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        """x / sqrt(mean(x²) + eps) * weight"""
        return self.add_bias(kernels.rms_norm(x, self.weight, self.eps))


class AddRMSNorm(Norm):
    """Adds to the residual stream and norms it. The same launch may quantize for the next layer."""

    fused_quantizer: Quantizer | None = None

    def quantize_for(self, consumer: Layer) -> None:
        self.fused_quantizer = consumer.quantizer()

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Activation, Tensor]:
        """norm(x + residual), and x + residual. The first layer has no residual yet."""
        if residual is None:
            return self.add_bias(kernels.rms_norm(x, self.weight, self.eps)), x
        if self.fused_quantizer is not None:
            return self.fused_quantizer.add_norm(x, residual, self.weight, self.bias, self.eps)
        normed, residual = kernels.add_rms_norm(x, residual, self.weight, self.eps)
        return self.add_bias(normed), residual


class LayerNorm(Norm):
    def load(self, weights: Weights) -> None:
        self.weight, self.bias = weights.load("weight", self.size), weights.load("bias", self.size)

    def forward(self, x: Tensor) -> Tensor:
        """(x - mean) / sqrt(variance + eps) * weight + bias"""
        return F.layer_norm(x, (self.size,), self.weight, self.bias, self.eps)
