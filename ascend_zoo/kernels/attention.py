"""Dense attention over a paged cache, its rotary embedding, and cache writes."""

import torch
from torch import Tensor

from ascend_zoo.kernels.host.attention import MASK_SIZE
from ascend_zoo.kernels.host.rotary import steps_by_row
from ascend_zoo.kernels.table import ops

# The one size that every attention operator accepts.
BLOCK_SIZE = 128


def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, *, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rot` values of each head of q and k [T, N, D]; table [max, rot] is cos‖sin.

    Value i pairs with value i + rot / 2, or, if `interleaved`, each even value with the next.
    """
    mode = "interleave" if interleaved else "half"
    rows = (x if steps_by_row(x) else x.contiguous() for x in (q.flatten(1), k.flatten(1)))
    new_q, new_k = ops.npu_mrope(positions, *rows, table, q.shape[2], rotary_mode=mode)
    return new_q.view(q.shape), new_k.view(k.shape)


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Store k and v [T, N, D] at distinct slots [T] of caches [blocks, 128, N, D]."""
    ops.npu_scatter_pa_kv_cache(k.contiguous(), v.contiguous(), k_cache, v_cache, slots, cache_mode="Norm")


def write_rows(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Store rows [T, W] at distinct slots [T] of a cache [blocks, 128, 1, W]."""
    ops.npu_scatter_nd_update_(cache.view(-1, cache.shape[-1]), slots[:, None], rows)


def causal_mask(device: torch.device | str) -> Tensor:
    """The one mask that `paged_attention` takes, whatever the lengths."""
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device=device).triu(1)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    mask: Tensor,
    block_table: Tensor,
    query_ends: list[int],
    kv_lengths: list[int],
    scale: float,
) -> Tensor:
    """Causal attention of q [T, N, D] over caches [blocks, 128, key heads, D], or their NZ form.

    Sequence b owns the rows of q up to `query_ends[b]`, which are the last of its `kv_lengths[b]` tokens.
    """
    is_nz = k_cache.ndim == 5
    # Only three-dimensional caches reach the kernel that takes every head size.
    caches = (k_cache, v_cache) if is_nz else (k_cache.flatten(2), v_cache.flatten(2))
    return ops.npu_fused_infer_attention_score(
        q.contiguous(),
        *caches,
        atten_mask=mask,
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=kv_lengths,
        block_table=block_table,
        num_heads=q.shape[1],
        scale=scale,
        input_layout="TND",
        num_key_value_heads=k_cache.shape[1 if is_nz else 2],
        sparse_mode=3,
        block_size=k_cache.shape[3 if is_nz else 1],
    )[0]
