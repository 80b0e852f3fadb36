"""MLA over every earlier token: with absorbed weights for decodes, and with expanded keys for prefills."""

import torch
from torch import Tensor

from ascend_zoo.kernels.table import ops

Partial = tuple[Tensor, Tensor]  # attention over some of the keys [T, N, D], and its log-sum-exp [T, N, 1]


def absorbed_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    *,
    mask: Tensor,
    block_table: Tensor,
    query_ends: list[int],
    kv_lengths: list[int],
    scale: float,
) -> Tensor:
    """Causal softmax(scale · (q_latent · latent + q_rope · rope)) @ latent, 1 to 16 queries a sequence."""
    # With one query a sequence, each query sees every key, and the operator refuses a mask.
    causal = len(q_latent) > len(query_ends)
    latents = latent_cache.flatten(2)
    return ops.npu_fused_infer_attention_score(
        q_latent.contiguous(),
        latents,
        latents,
        query_rope=q_rope.contiguous(),
        key_rope=rope_cache.flatten(2),
        atten_mask=mask if causal else None,
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=kv_lengths,
        block_table=block_table,
        num_heads=q_latent.shape[1],
        scale=scale,
        input_layout="TND",
        num_key_value_heads=1,
        sparse_mode=3 if causal else 0,
        block_size=latent_cache.shape[1],
    )[0]


def packed_attention(
    q: Tensor,
    q_rope: Tensor,
    k: Tensor,
    k_rope: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None,
    query_ends: list[int],
    key_ends: list[int],
    scale: float,
) -> Partial:
    """Attention of q [T, N, 128] over unpaged k and v [S, N, 128], with the sequences concatenated.

    q_rope is [T, N, 64] and k_rope [S, 1, 64]. It is causal if the mask is given.
    """
    k_rope = k_rope.expand(-1, q.shape[1], -1)
    q, q_rope, k, k_rope, v = (x.contiguous() for x in (q, q_rope, k, k_rope, v))
    return ops.npu_fused_infer_attention_score(
        q,
        k,
        v,
        query_rope=q_rope,
        key_rope=k_rope,
        atten_mask=mask,
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=key_ends,
        num_heads=q.shape[1],
        scale=scale,
        input_layout="TND",
        num_key_value_heads=q.shape[1],
        sparse_mode=0 if mask is None else 3,
        softmax_lse_flag=True,
    )


def merge_attention(total: Partial, part: Partial) -> None:
    """Merge attention over more keys into a float32 total, in place. A log-sum-exp of -inf adds nothing."""
    (out, lse), (more, more_lse) = total, part
    out.lerp_(more.float(), torch.sigmoid(more_lse - lse))
    lse.copy_(torch.logaddexp(lse, more_lse))
