"""Multi-head latent attention: queries and cache rows, the indexer, and sparse attention.

cos and sin are [T, 64], each frequency twice as cat(f, f). The caches are [blocks, 128, 1, 512] for latents
and [blocks, 128, 1, 64] for rotary keys. Rotary values arrive interleaved, as checkpoints store them.
Every kernel here returns them de-interleaved, in both queries and keys, so their dot products are unchanged.

An int8 latent cache is [blocks, 128, 1, 656]. Its rows also hold the rotary keys and the scales (see
`PACKED_PARTS`), so its rotary cache is empty.
"""

import torch
from torch import Tensor

from ascend_zoo.kernels.attention.paged import write_rows
from ascend_zoo.kernels.host.attention.mla import PROLOG_HEAD_SIZES, PROLOG_HIDDEN_SIZES, PROLOG_QUERY_RANKS
from ascend_zoo.kernels.limits import LATENT_SIZE, MLA_HEADS, TILE_SIZE
from ascend_zoo.kernels.norm import rms_norm
from ascend_zoo.kernels.quantize import quantize_dynamic
from ascend_zoo.kernels.table import ops


def _per_token(x: Tensor) -> Tensor:
    return x.contiguous()[:, None, None]


def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [T, N, 64]."""
    return ops.npu_interleave_rope(x.contiguous()[:, :, None], _per_token(cos), _per_token(sin))[:, :, 0]


def write_latent(
    kv: Tensor,
    norm_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    slots: Tensor,
    eps: float,
) -> None:
    """Normalise the first 512 values of kv [T, 576], rotate the last 64, and store both."""
    if latent_cache.dtype == torch.int8:  # the fused operator cannot write a scale for each tile
        latent = rms_norm(kv[:, :LATENT_SIZE], norm_weight, eps)
        values, scales = quantize_dynamic(latent.unflatten(1, (-1, TILE_SIZE)))
        parts = values, rope_interleaved(kv[:, None, LATENT_SIZE:], cos, sin), scales
        write_rows(latent_cache, torch.cat([part.flatten(1).view(torch.int8) for part in parts], 1), slots)
        return
    kv, cos, sin = _per_token(kv), _per_token(cos), _per_token(sin)
    ops.npu_kv_rmsnorm_rope_cache_v2(
        kv, norm_weight, cos, sin, slots, rope_cache, latent_cache, epsilon=eps, cache_mode="PA"
    )


def mla_prolog_fits(hidden: int, q_rank: int, heads: int, nope_size: int, dtype: torch.dtype) -> bool:
    """Whether `mla_prolog` takes a model of these sizes."""
    return (
        "npu_mla_prolog_v3" not in ops.plain
        and dtype == torch.bfloat16
        and hidden in PROLOG_HIDDEN_SIZES
        and q_rank in PROLOG_QUERY_RANKS
        and heads in MLA_HEADS
        and nope_size in PROLOG_HEAD_SIZES
    )


def mla_prolog(
    x: Tensor,
    *,
    x_scale: Tensor | None = None,
    w_dq: Tensor,
    w_uq: Tensor,
    w_dkv: Tensor,
    dq_scale: Tensor | None = None,
    uq_scale: Tensor | None = None,
    dkv_scale: Tensor | None = None,
    w_uk: Tensor,
    q_norm: Tensor,
    kv_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    clip: Tensor | None = None,
    slots: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """From x [T, H] to the absorbed query [T, N, 512], its rotary part [T, N, 64] and c_q [T, rank].

    c_q = norm(x @ w_dq), the query is c_q @ w_uq with its non-rotary part multiplied by w_uk [N, D, 512], and
    x @ w_dkv is stored as by `write_latent`. w_dq, w_uq and w_dkv are NZ [in, out]: all bf16, or w_uq alone
    int8, or all int8 along with x. An int8 weight has float32 scales [out], and an int8 x has scales [T].
    An int8 cache needs an int8 w_uq, and the clipping factor `clip`, a float32 [1] that holds 1.
    """
    int8_cache = int(latent_cache.dtype == torch.int8)
    q_latent, q_rope, _, c_q, c_q_scale = ops.npu_mla_prolog_v3(
        x.contiguous(),
        w_dq,
        w_uq,
        w_uk,
        w_dkv,
        q_norm,
        kv_norm,
        sin.contiguous(),
        cos.contiguous(),
        latent_cache,
        rope_cache,
        cache_index=slots,
        dequant_scale_x=None if x_scale is None else x_scale[:, None],
        dequant_scale_w_dq=None if dq_scale is None else dq_scale[None],
        dequant_scale_w_uq_qr=None if uq_scale is None else uq_scale[None],
        dequant_scale_w_dkv_kr=None if dkv_scale is None else dkv_scale[None],
        k_nope_clip_alpha=clip,
        rmsnorm_epsilon_cq=eps,
        rmsnorm_epsilon_ckv=eps,
        query_norm_flag=True,
        weight_quant_mode=2 if x.dtype == torch.int8 else 1 if w_uq.dtype == torch.int8 else 0,
        kv_cache_quant_mode=3 * int8_cache,
        ckvkr_repo_mode=int8_cache,
        quant_scale_repo_mode=int8_cache,
    )
    if c_q.dtype == torch.int8:
        c_q = (c_q * c_q_scale).bfloat16()
    return q_latent, q_rope, c_q


def lightning_indexer(
    q: Tensor,
    key_cache: Tensor,
    weights: Tensor,
    *,
    block_table: Tensor,
    query_ends: Tensor,
    kv_lengths: Tensor,
    count: int,
    key_scales: Tensor | None = None,
) -> Tensor:
    """The lightning indexer's causal top-k key positions: int32 [T, 1, count], padded with -1.

    The score of key k is Σₕ weights[t, h] · relu(q[t, h] · k), for q [T, N, 128] and weights [T, N].
    int8 keys have float16 `key_scales` [blocks, 128, 1, 1], and then each head of q is quantized too.
    """
    lengths = {"actual_seq_lengths_query": query_ends, "actual_seq_lengths_key": kv_lengths}
    layout = {
        "block_table": block_table,
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": count,
    }
    if key_scales is None:
        q, weights = q.contiguous(), weights.contiguous()
        return ops.npu_lightning_indexer(q, key_cache, weights, **lengths, **layout)[0]
    q, q_scales = quantize_dynamic(q)
    factors = weights.half().contiguous(), q_scales.half(), key_scales[..., 0]
    return ops.npu_quant_lightning_indexer(q, key_cache, *factors, 0, 0, **lengths, **layout)


def sparse_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    indices: Tensor,
    *,
    block_table: Tensor,
    query_ends: Tensor,
    kv_lengths: Tensor,
    scale: float,
) -> Tensor:
    """softmax(scale · (q_latent · latent + q_rope · rope)) @ latent at `indices`: [T, N, 512]."""
    lengths = {"actual_seq_lengths_query": query_ends, "actual_seq_lengths_kv": kv_lengths}
    layout = {"block_table": block_table, "layout_query": "TND", "layout_kv": "PA_BSND", "attention_mode": 2}
    args = latent_cache, latent_cache, indices, scale
    if latent_cache.dtype == torch.int8:
        q = torch.cat([q_latent, q_rope], -1)
        return ops.npu_kv_quant_sparse_flash_attention(q, *args, 2, 2, **lengths, **layout)
    rotary = {"query_rope": q_rope.contiguous(), "key_rope": rope_cache}
    return ops.npu_sparse_flash_attention(q_latent.contiguous(), *args, **rotary, **lengths, **layout)[0]
