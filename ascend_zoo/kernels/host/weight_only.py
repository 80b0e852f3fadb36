"""The twin of the matmul of half activations by int8 or int4 weights, and the unpacking of int4."""

import torch
from torch import Tensor

from ascend_zoo.kernels.host.checks import HALF, documented, operand
from ascend_zoo.kernels.host.maths import matmul
from ascend_zoo.kernels.host.matmul import MAX_INNER_SIZE
from ascend_zoo.kernels.host.twin import Result, Results, Unused, twin

INT4_MAX_K = 18432  # an int4 grouped matmul must fit a row of x in a vector core's buffer


def unpack(weight: Tensor) -> Tensor:
    """An int32 weight [k, n / 8] as its int4 values, int8 [k, n]. An int8 weight stays as it is."""
    if weight.dtype != torch.int32:
        return weight
    pairs = weight.view(torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(1)


def out_features(weight: Tensor) -> int:
    return weight.shape[-1] * (8 if weight.dtype == torch.int32 else 1)


def dequant_matmul(x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """Dequantize the weight and round it to x's type before the matmul, as the vendor's kernel does."""
    weight = unpack(weight).float()
    return matmul(x, (weight if offset is None else weight.add_(offset)).mul_(scale).to(x.dtype))


def _weight_quant_matmul(
    x: Tensor, weight: Tensor, antiquant_scale: Tensor, antiquant_offset: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = dequant_matmul(x, weight, antiquant_scale, antiquant_offset)
    return y if bias is None else y.add_(bias)


@twin(_weight_quant_matmul)
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Unused = None,
    quant_offset: Unused = None,
    bias: Tensor | None = None,
    antiquant_group_size: Unused = 0,
    inner_precise: Unused = 0,
    weight_dtype: Unused = None,
) -> Results:
    m, k = operand("x", x, (None, None), *HALF).shape
    n = out_features(operand("weight", weight, (k, None), torch.int8, torch.int32, strided=True))
    transposed = weight.dtype == torch.int8 and weight.T.is_contiguous()
    documented(weight.is_contiguous() or transposed, "weight must be contiguous, or a transposed int8 one")
    documented(max(k, n) <= MAX_INNER_SIZE, "k and n must be at most 65535")
    operand("antiquant_scale", antiquant_scale, (n,), x.dtype)
    if antiquant_offset is not None:
        operand("antiquant_offset", antiquant_offset, (n,), x.dtype)
    if bias is not None:
        operand("bias", bias, (n,), torch.float32 if x.dtype == torch.bfloat16 else x.dtype)
    return Result((m, n), x.dtype)
