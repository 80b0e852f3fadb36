"""Matmuls whose weights have fewer bits than their activations: W8A16, W4A16 and W4A8.

An int4 weight [..., k, n] is held as int32 [..., k, n / 8]. Each byte holds two adjacent columns, the first
in its low four bits.
"""

import torch
from torch import Tensor

from ascend_zoo.kernels.matmul import matmul_scale, to_nz
from ascend_zoo.kernels.moe import grouped_matmul
from ascend_zoo.kernels.table import ops


def narrow_matmul(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Half x [T, k] @ ((weight [k, n] + offset [n]) · scale [n]) + bias, the weight int8 or int4."""
    return ops.npu_weight_quant_batchmatmul(x.contiguous(), weight, scale, offset, bias=bias)


def narrow_bias_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of `narrow_matmul`'s bias, for activations of type `dtype`."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def grouped_narrow_matmul(rows: Tensor, w: Tensor, scale: Tensor, offset: Tensor, counts: Tensor) -> Tensor:
    """`grouped_matmul` of half rows by (int8 w [E, k, n] + offset [E, n]) · scale [E, n]."""
    return grouped_matmul(rows, w, counts, antiquant_scale=[scale], antiquant_offset=[offset])


def int4_to_nz(pairs: Tensor) -> Tensor:
    """Lay out int4 weights, packed in pairs as int8 [E, k, n / 2], for `grouped_int4_matmul`."""
    return to_nz(pairs).view(torch.int32)


def int4_operands(pairs: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """`grouped_int4_matmul`'s w_scale and correction, from int4 pairs [n / 2, k] and float32 scales [n].

    The device cannot multiply int8 by int4. The operator splits x - 8 into two int4 parts and multiplies
    each, so its result lacks 8 · Σₖ w · scale. That term is the correction, made on the host at load.
    """
    encoded = matmul_scale(scale, torch.float16, per_token=False)
    sums = [half.sum(1, dtype=torch.int32) for half in (pairs << 4 >> 4, pairs >> 4)]
    return encoded, 8 * torch.stack(sums, 1).flatten() * encoded.int().view(torch.float32)


def grouped_int4_matmul(
    rows: Tensor,
    row_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    correction: Tensor,
    counts: Tensor,
    *,
    dtype: torch.dtype,
) -> Tensor:
    """`grouped_int8_matmul` by int4 w [E, k, n], with w_scale [E, 1, n] and correction [E, n]."""
    operands = {"scale": [w_scale], "bias": [correction], "per_token_scale": [row_scale]}
    return grouped_matmul(rows, w, counts, output_dtype=dtype, **operands)
