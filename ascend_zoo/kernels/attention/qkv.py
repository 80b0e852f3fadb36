"""Qwen3's QK norm, rotary embedding and cache write as one operator, which writes only NZ caches."""

from torch import Tensor

from ascend_zoo.kernels.host.attention.qkv import HEAD_SIZE, TILE
from ascend_zoo.kernels.table import ops


def qkv_prolog_fits(size: int) -> bool:
    return size == HEAD_SIZE and ops.nz_caches


def as_nz(cache: Tensor) -> Tensor:
    """View a cache [blocks, 128, N, D] as NZ [blocks, N, D / 16, 128, 16]. Each block keeps its memory."""
    blocks, tokens, heads, _ = cache.shape
    return cache.view(blocks, heads, -1, tokens, TILE)


def qkv_prolog(
    qkv: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    eps: float,
) -> Tensor:
    """Split qkv [T, q ‖ k ‖ v]; norm and rotate each head of q and k; store k and v. Returns q [T, N, D]."""
    tokens, all_heads, kv_heads = len(qkv), qkv.shape[1] // HEAD_SIZE, k_cache.shape[1]
    heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(tokens, heads * HEAD_SIZE)
    ops.npu_qkv_rms_norm_rope_cache(
        qkv,
        q_norm,
        k_norm,
        cos,
        sin,
        slots,
        q,
        k_cache.flatten(1, 2),
        v_cache.flatten(1, 2),
        [1, tokens, all_heads, HEAD_SIZE],
        [heads, kv_heads, kv_heads],
        epsilon=eps,
    )
    return q.view(tokens, heads, HEAD_SIZE)
