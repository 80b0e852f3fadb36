"""Keys and values cached as int8, with a calibrated scale and offset for each channel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_zoo.kernels.table import ops


class CacheScale(NamedTuple):
    """stored = round(x / scale + offset), so x = (stored + shift) · step. All are [key heads · D]."""

    scale: Tensor
    offset: Tensor
    step: Tensor
    shift: Tensor

    @classmethod
    def of(cls, scale: Tensor, offset: Tensor, dtype: torch.dtype) -> "CacheScale":
        """Cast to the operators' types. Writes and reads use the same scale, rounded to `dtype`."""
        step, shift = scale.to(dtype), -offset.to(dtype)
        if dtype == torch.bfloat16:
            return cls(step, -shift, step, shift)
        return cls(step.float(), offset.int(), step, shift)


def quantize_heads(x: Tensor, s: CacheScale) -> Tensor:
    """Keys or values [T, key heads, D] to int8."""
    return ops.npu_quantize(x.flatten(1), s.scale, s.offset, torch.qint8, -1).view(x.shape)


def dequantize_blocks(cache: Tensor, blocks: Tensor, s: CacheScale, capacity: int) -> Tensor:
    """Dequantize `blocks` of an int8 cache into the start of a new half cache of `capacity` blocks.

    Its memory use does not depend on len(blocks), so memory profiling sees the worst case in any step.
    """
    shape, used = (capacity, *cache.shape[1:]), slice(len(blocks))
    picked = torch.index_select(cache, 0, blocks, out=cache.new_empty(shape)[used])
    wide = cache.new_empty(shape, dtype=s.step.dtype)
    wide[used].copy_(picked).flatten(2).add_(s.shift).mul_(s.step)
    return wide


def int8_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: CacheScale,
    v_scale: CacheScale,
    *,
    block_table: Tensor,
    kv_lengths: list[int],
    scale: float,
) -> Tensor:
    """Attention of q [T, N, D] over int8 caches. Each query has its own block table row and length."""
    return ops.npu_fused_infer_attention_score(
        q.contiguous().view(len(q), 1, -1),
        k_cache.flatten(2),
        v_cache.flatten(2),
        key_antiquant_scale=k_scale.step[None],
        key_antiquant_offset=k_scale.shift[None],
        value_antiquant_scale=v_scale.step[None],
        value_antiquant_offset=v_scale.shift[None],
        actual_seq_lengths_kv=kv_lengths,
        block_table=block_table,
        num_heads=q.shape[1],
        scale=scale,
        input_layout="BSH",
        num_key_value_heads=k_cache.shape[2],
        block_size=k_cache.shape[1],
    )[0].view(q.shape)
