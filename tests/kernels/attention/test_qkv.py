import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from ascend_zoo import kernels
from tests.kernels.operands import Pages, angles, assert_rounded

SIZE, EPS = 128, 1e-6


def normed(x, weight):
    norm = modeling_qwen3.Qwen3RMSNorm(SIZE, EPS)
    norm.weight.data = weight.float()
    return norm(x.float()).detach()


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (8, 1)])
def test_the_fused_prolog_matches_transformers_and_attention_reads_its_layout(heads, kv_heads, dtype):
    pages = Pages((130, 130), (3, 3))
    qkv = torch.randn(pages.tokens, (heads + 2 * kv_heads) * SIZE).to(dtype)
    q_norm, k_norm = (1 + torch.randn(2, SIZE) / 4).to(dtype)
    cos, sin = angles(pages.tokens, SIZE, dtype)
    caches = [kernels.as_nz(pages.empty(kv_heads, SIZE, dtype)) for _ in range(2)]

    query = kernels.qkv_prolog(qkv, q_norm, k_norm, cos, sin, *caches, pages.slots, EPS)

    q, k, v = qkv.unflatten(1, (-1, SIZE)).split([heads, kv_heads, kv_heads], 1)
    q, k = modeling_qwen3.apply_rotary_pos_emb(normed(q, q_norm), normed(k, k_norm), cos.float(), sin.float())
    assert_rounded(query, q, dtype)
    # The vendor's PA_NZ: [blocks, heads * size / 16, block size, 16].
    stored = [cache.flatten(1, 2).transpose(1, 2).reshape(-1, kv_heads, SIZE) for cache in caches]
    for rows, expected in zip(stored, (k, v), strict=True):
        assert_rounded(rows[pages.slots], expected, dtype)
        assert (~rows.isnan()).sum() == expected.numel()

    batch = {"block_table": pages.table, "query_ends": pages.ends, "kv_lengths": pages.lengths}
    attended = kernels.paged_attention(query, *caches, mask=kernels.causal_mask("cpu"), scale=0.1, **batch)
    keys, values = (rows[pages.slots].double().repeat_interleave(heads // kv_heads, 1) for rows in stored)
    expected = [
        (((keys[seen] * row).sum(-1, keepdim=True) * 0.1).softmax(0) * values[seen]).sum(0)
        for row, seen in zip(query, pages.visible(), strict=True)
    ]
    assert_rounded(attended, torch.stack(expected), dtype)
