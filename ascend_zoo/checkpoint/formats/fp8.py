"""Widens FP8 (E4M3) weights. torch's own cast takes one value at a time, and is several times slower."""

import torch
from torch import Tensor

NAN = 0x7F  # without the sign bit
CHUNK = 1 << 17  # values at a time, so that each pass finds them in the processor's cache


def has_nan(weight: Tensor) -> bool:
    signed, unsigned = weight.view(torch.int8), weight.view(torch.uint8)
    return weight.numel() > 0 and bool(signed.amax() == NAN or unsigned.amax() == NAN | 0x80)


def block_maxima(weight: Tensor, width: int) -> Tensor:
    """float32 [rows, blocks]: the largest magnitude in each `width` columns. Codes sort as magnitudes do."""
    codes = torch.nn.functional.pad(weight.view(torch.uint8) & 0x7F, (0, -weight.shape[1] % width))
    return codes.unflatten(1, (-1, width)).amax(2).view(weight.dtype).float()


def widen(weight: Tensor, scales: Tensor, blocks: Tensor) -> Tensor:
    """float32 [rows, columns], in which row i is multiplied by scales[blocks[i]]."""
    wide = torch.empty(weight.shape, dtype=torch.float32)
    step, scales = max(CHUNK // weight.shape[1], 1), scales * 256
    for codes, rows, own in zip(*(each.split(step) for each in (weight, wide, blocks)), strict=True):
        # Moved into float16's fields, a code reads as its value / 256, subnormal or not. Widening the
        # byte copied its sign into the exponent's top bit, which is cleared.
        bits = codes.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000)
        rows.copy_(bits.view(torch.float16)).mul_(scales.index_select(0, own))
    return wide
