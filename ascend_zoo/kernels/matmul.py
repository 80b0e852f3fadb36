"""Matmuls, and the load-time encodings of their weights and scales."""

import torch
from torch import Tensor

from ascend_zoo.kernels.host.matmul import FRACTAL_NZ, IGNORED_SCALE_BITS
from ascend_zoo.kernels.host.tuned.matmul import constants
from ascend_zoo.kernels.recording import Recording
from ascend_zoo.kernels.table import ops


def to_nz(w: Tensor) -> Tensor:
    """Copy a weight [..., k, n] into the NZ layout. Do this last, because any later copy loses the layout."""
    return ops.npu_format_cast(w.contiguous(), FRACTAL_NZ)


def constant(weight: Tensor) -> Tensor:
    """Mark a weight as changed only by `overwrite`, so that on a CPU `linear` may cache a packed copy."""
    constants[weight] = {}
    return weight


def overwrite(weight: Tensor, values: Tensor) -> None:
    """Give a weight new values at its old address, where an NPU's graphs will find them."""
    weight.copy_(values)
    if constants.get(weight):
        constants[weight] = {}
        Recording.discard_all()  # a CPU's graphs still point at the old packed copies


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [T, k] @ weight [n, k]ᵀ + bias, all of one float type."""
    return ops.npu_linear(x, weight, bias)


def matmul_scale(scale: Tensor, dtype: torch.dtype, *, per_token: bool) -> Tensor:
    """Encode float32 scales [n] for an `int8_matmul` whose result has type `dtype`."""
    if per_token or dtype != torch.float16:
        return scale
    # This form takes scales packed in int64, and would pack float32 ones with an extra launch on every call.
    # The hardware ignores their low bits, so they are rounded here.
    half_step = 1 << (IGNORED_SCALE_BITS - 1)
    bits = (scale.view(torch.int32).long() + half_step) & 0xFFFFFFFF
    return bits >> IGNORED_SCALE_BITS << IGNORED_SCALE_BITS


def int8_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype,
) -> Tensor:
    """(x [T, k] @ weight [k, n]) · scale [n] · token_scale [T].

    An int32 bias is added before the scales, and a float one after them.
    """
    return ops.npu_quant_matmul(x, weight, scale, pertoken_scale=token_scale, bias=bias, output_dtype=dtype)


def head_matmul(x: Tensor, w: Tensor) -> Tensor:
    """One matmul for each head: x [T, N, k] and w [N, k, n] give [T, N, n]."""
    return ops.npu_transpose_batchmatmul(x, w, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))
