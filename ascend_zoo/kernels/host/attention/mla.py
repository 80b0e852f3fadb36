"""Twins of the operators that turn hidden states into MLA's queries and cache rows."""

import torch
from torch import Tensor

from ascend_zoo.kernels.host.attention.cache import store
from ascend_zoo.kernels.host.checks import HALF, documented, implemented, operand, paged
from ascend_zoo.kernels.host.maths import normalize, quantize_rows, rotate_pairs, scaled_matmul
from ascend_zoo.kernels.host.twin import Result, Results, Unused, twin
from ascend_zoo.kernels.limits import LATENT_SIZE, MLA_HEADS, PACKED_PARTS, PACKED_SIZE, ROPE_SIZE, TILE_SIZE

PROLOG_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
PROLOG_QUERY_RANKS = (1536, 2048)
PROLOG_HEAD_SIZES = (128, 192)


def pack(latent: Tensor, rope: Tensor) -> Tensor:
    """Rows of an int8 cache, from latents [..., 512] and 16-bit rotary keys [..., 64]."""
    values, scales = quantize_rows(latent.unflatten(-1, (-1, TILE_SIZE)))
    return torch.cat([values.flatten(-2), rope.contiguous().view(torch.int8), scales.view(torch.int8)], -1)


def unpack(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantize rows from `pack` to float32 [..., 576]. `dtype` is the type of their rotary keys."""
    values, rope, scales = (part.contiguous() for part in rows.split_with_sizes(PACKED_PARTS, -1))
    latent = values.unflatten(-1, (-1, TILE_SIZE)).float() * scales.view(torch.float32)[..., None]
    return torch.cat([latent.flatten(-2), rope.view(dtype).float()], -1)


def _check_caches(latent_cache: Tensor, rope_cache: Tensor, dtype: torch.dtype) -> None:
    paged("the latent cache", latent_cache, (1, LATENT_SIZE), dtype)
    operand("the rotary cache", rope_cache, (*latent_cache.shape[:3], ROPE_SIZE), dtype)


def _write_latent(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    epsilon: float,
) -> tuple[None, None]:
    latent, _ = normalize(kv[..., :LATENT_SIZE], gamma, epsilon)
    rope = rotate_pairs(kv[..., LATENT_SIZE:], cos, sin)
    if ckv_cache.dtype == torch.int8:
        store(ckv_cache, index, pack(latent, rope.to(kv.dtype)))
    else:
        store(ckv_cache, index, latent)
        store(k_cache, index, rope)
    return None, None


@twin(_write_latent)
def npu_kv_rmsnorm_rope_cache_v2(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Unused = None,
    c_kv_scale: Unused = None,
    k_rope_offset: Unused = None,
    c_kv_offset: Unused = None,
    v: Unused = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: Unused = False,
    k_cache_dtype: Unused = None,
    ckv_cache_dtype: Unused = None,
) -> Results:
    implemented(cache_mode == "PA" and kv.shape[2:3] == (1,), "cache_mode must be 'PA', with one token a row")
    rows = operand("kv", kv, (None, 1, 1, LATENT_SIZE + ROPE_SIZE), *HALF).shape[:3]
    operand("gamma", gamma, (LATENT_SIZE,), kv.dtype)
    operand("cos", cos, (*rows, ROPE_SIZE), kv.dtype)
    operand("sin", sin, cos.shape, kv.dtype)
    operand("index", index, rows[:1], torch.int64)
    _check_caches(ckv_cache, k_cache, kv.dtype)
    return Result((*rows, ROPE_SIZE), kv.dtype), Result((*rows, LATENT_SIZE), kv.dtype)


def _prolog(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    cache_index: Tensor,
    dequant_scale_x: Tensor | None,
    dequant_scale_w_dq: Tensor | None,
    dequant_scale_w_uq_qr: Tensor | None,
    dequant_scale_w_dkv_kr: Tensor | None,
    k_nope_clip_alpha: Tensor | None,
    rmsnorm_epsilon_cq: float,
    rmsnorm_epsilon_ckv: float,
) -> tuple[Tensor, Tensor, None, Tensor, Tensor | None]:
    # The vendor clips each tile to k_nope_clip_alpha times its largest magnitude, so 1 clips nothing.
    implemented(k_nope_clip_alpha is None or k_nope_clip_alpha.item() == 1, "k_nope_clip_alpha must be 1")
    kv = scaled_matmul(token_x, weight_dkv_kr, dequant_scale_x, dequant_scale_w_dkv_kr).bfloat16()
    _write_latent(
        kv, rmsnorm_gamma_ckv, rope_cos, rope_sin, cache_index, kr_cache, kv_cache, rmsnorm_epsilon_ckv
    )

    c_q = scaled_matmul(token_x, weight_dq, dequant_scale_x, dequant_scale_w_dq).bfloat16()
    c_q, _ = normalize(c_q, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)
    c_q, scale = quantize_rows(c_q) if weight_uq_qr.dtype == torch.int8 else (c_q.bfloat16(), None)
    q = scaled_matmul(c_q, weight_uq_qr, scale, dequant_scale_w_uq_qr).bfloat16()
    q = q.unflatten(1, (len(weight_uk), -1))
    q_latent = torch.einsum("tnd,ndl->tnl", q[..., :-ROPE_SIZE].float(), weight_uk.float())
    q_rope = rotate_pairs(q[..., -ROPE_SIZE:], rope_cos[:, None], rope_sin[:, None])
    return q_latent, q_rope, None, c_q, None if scale is None else scale[:, None]


@twin(_prolog, nz=("weight_dq", "weight_uq_qr", "weight_dkv_kr"))
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Unused = None,
    quant_scale_ckr: Unused = None,
    smooth_scales_cq: Unused = None,
    actual_seq_len: Unused = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: Unused = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: Unused = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: Unused = 128,
    qc_qr_scale: Unused = 1.0,
    kc_scale: Unused = 1.0,
    token_x_dtype: Unused = None,
    weight_dq_dtype: Unused = None,
    weight_uq_qr_dtype: Unused = None,
    weight_dkv_kr_dtype: Unused = None,
    kv_cache_dtype: Unused = None,
) -> Results:
    implemented(query_norm_flag, "query_norm_flag must be True")
    documented(weight_quant_mode in (0, 1, 2), "weight_quant_mode must be 0, 1 or 2")
    bf16 = torch.bfloat16
    down = torch.int8 if weight_quant_mode == 2 else bf16
    up = torch.int8 if weight_quant_mode else bf16

    tokens, hidden = operand("token_x", token_x, (None, None), down).shape
    rank = operand("weight_dq", weight_dq, (hidden, None), down).shape[1]
    heads, size, _ = operand("weight_uk", weight_uk, (None, None, LATENT_SIZE), bf16).shape
    documented(hidden in PROLOG_HIDDEN_SIZES, "the hidden size must be 7680 or a multiple of 1024 up to 8192")
    documented(rank in PROLOG_QUERY_RANKS, "the query rank must be 1536 or 2048")
    documented(heads in MLA_HEADS, "the number of heads must be a power of two, up to 128")
    documented(size in PROLOG_HEAD_SIZES, "the head size must be 128 or 192")
    operand("weight_uq_qr", weight_uq_qr, (rank, heads * (size + ROPE_SIZE)), up)
    operand("weight_dkv_kr", weight_dkv_kr, (hidden, LATENT_SIZE + ROPE_SIZE), down)
    operand("rmsnorm_gamma_cq", rmsnorm_gamma_cq, (rank,), bf16)
    operand("rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, (LATENT_SIZE,), bf16)
    operand("rope_sin", rope_sin, (tokens, ROPE_SIZE), bf16)
    operand("rope_cos", rope_cos, (tokens, ROPE_SIZE), bf16)
    operand("cache_index", cache_index, (tokens,), torch.int64)
    implemented(kv_cache_quant_mode in (0, 3), "kv_cache_quant_mode must be 0, or 3 for tiles")
    tiled = kv_cache_quant_mode == 3
    documented(ckvkr_repo_mode == quant_scale_repo_mode == tiled, "both repo modes must be 1 for tiles alone")
    if tiled:
        documented(weight_quant_mode, "a cache of int8 tiles needs an int8 weight_uq_qr")
        paged("kv_cache", kv_cache, (1, PACKED_SIZE), torch.int8)
        documented(not kr_cache.numel(), "kr_cache must be empty")
        operand("k_nope_clip_alpha", k_nope_clip_alpha, (1,), torch.float32)
    else:
        documented(k_nope_clip_alpha is None, "k_nope_clip_alpha belongs to a cache of int8 tiles only")
        _check_caches(kv_cache, kr_cache, bf16)
    for name, scale, shape, dtype in (
        ("dequant_scale_x", dequant_scale_x, (tokens, 1), down),
        ("dequant_scale_w_dq", dequant_scale_w_dq, (1, rank), down),
        ("dequant_scale_w_uq_qr", dequant_scale_w_uq_qr, (1, weight_uq_qr.shape[1]), up),
        ("dequant_scale_w_dkv_kr", dequant_scale_w_dkv_kr, (1, weight_dkv_kr.shape[1]), down),
    ):
        if dtype == torch.int8:
            operand(name, scale, shape, torch.float32)
        else:
            documented(scale is None, f"{name} belongs to an int8 operand only")
    return (
        Result((tokens, heads, LATENT_SIZE), bf16),
        Result((tokens, heads, ROPE_SIZE), bf16),
        Result((0,), torch.float32),
        Result((tokens, rank), up),
        Result((tokens, 1) if weight_quant_mode else (0,), torch.float32),
    )
