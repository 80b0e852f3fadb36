"""Formulas that several twins share. Results are float32 unless said."""

import torch
from torch import Tensor
from torch.nn import functional

# Elements in a temporary: small enough for the processor's cache.
_TILE = 1 << 18
# 1024 products of two int8 values add up to at most 2**24, which float32 holds exactly.
_EXACT_TERMS = 1024


def normalize(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMS norm over the last dimension, and the factor (mean x² + ε)^-½."""
    x = x.float()
    rstd = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (x * rstd).mul_(gamma), rstd


def saturate(x: Tensor) -> Tensor:
    """The nearest int8, ties to even."""
    return x.round().nan_to_num_(0).clamp_(-128, 127).to(torch.int8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 rows, and each row's scale: its largest magnitude / 127."""
    x = x.float()
    scale = x.abs().amax(-1) / 127
    return saturate(x / scale[..., None]), scale


def gate(x: Tensor) -> Tensor:
    """silu(first half) · second half."""
    first, second = x.float().chunk(2, -1)
    return functional.silu(first) * second


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the pairs (x[2i], x[2i+1]), and leave them de-interleaved: all firsts, then all seconds."""
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


def matmul(x: Tensor, w: Tensor) -> Tensor:
    """x [m, k] @ w [k, n], accumulated in float32; exactly, in int32, if both are int8.

    Most processors multiply float32 many times faster than half or int8, so w is widened, a tile at a time.
    """
    exact = w.dtype == torch.int8
    if not exact and w.numel() <= 2 * _TILE:
        return x.float() @ w.float()
    depth = _EXACT_TERMS if exact else len(w)
    width = max(_TILE // min(depth, len(w)), 64)
    y = x.new_zeros(len(x), w.shape[1], dtype=torch.int32 if exact else torch.float32)
    for left, right in zip(x.float().split(depth, 1), w.split(depth), strict=True):
        for out, tile in zip(y.split(width, 1), right.split(width, 1), strict=True):
            out += (left @ tile.float()).to(y.dtype)
    return y


def scaled_matmul(x: Tensor, w: Tensor, row_scale: Tensor | None, column_scale: Tensor | None) -> Tensor:
    """(x @ w) · column_scale · row_scale, either scale being optional."""
    y = matmul(x, w).float()
    if column_scale is not None:
        y *= column_scale
    return y if row_scale is None else y.mul_(row_scale.view(-1, 1))
