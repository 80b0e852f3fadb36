import pytest
import torch
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.gptj import modeling_gptj

from ascend_zoo import kernels
from tests.kernels.operands import Pages, angles, assert_rounded, strided


@pytest.mark.parametrize("rot", [128, 64])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_matches_transformers(rot, interleaved, dtype):
    # k is cut from rows whose length the operator cannot step over.
    q, k = strided(6, 4, 128, dtype=dtype), torch.randn(6, 1, 132).to(dtype)[..., :128]
    cos, sin = angles(50, rot, dtype)
    table = torch.cat([cos[:, : rot // 2], sin[:, : rot // 2]], 1)
    positions = torch.tensor([0, 49, 7, 7, 20, 3])
    cos, sin, before = cos[positions].float(), sin[positions].float(), q.clone()

    actual = kernels.rope(q, k, positions, table, interleaved=interleaved)

    for x, y in zip((q.float(), k.float()), actual, strict=True):
        if interleaved:
            halves = sin[None, :, : rot // 2], cos[None, :, : rot // 2]
            turned = modeling_gptj.apply_rotary_pos_emb(x[None, ..., :rot], *halves)[0]
            expected = torch.cat([turned, x[..., rot:]], -1)
        else:
            expected, _ = modeling_gpt_neox.apply_rotary_pos_emb(x, x, cos, sin)
        assert_rounded(y, expected, dtype)
    assert q.equal(before)


def test_writes_touch_their_slots_only(dtype):
    k, v, slots = strided(3, 1, 64, dtype=dtype), strided(3, 1, 64, dtype=dtype), torch.tensor([255, 0, 130])
    caches = torch.zeros(3, 2, 128, 1, 64, dtype=dtype)
    kernels.write_kv(k, v, caches[0], caches[1], slots)
    kernels.write_rows(caches[2], v[:, 0], slots)

    expected = torch.zeros_like(caches)
    expected[:, [1, 0, 1], [127, 0, 2]] = torch.stack([k, v, v])
    assert caches.equal(expected)


def attend(q, k, v, pages):
    k_cache, v_cache = (pages.empty(*k.shape[1:], k.dtype) for _ in range(2))
    kernels.write_kv(k, v, k_cache, v_cache, pages.slots)
    batch = {"block_table": pages.table, "query_ends": pages.ends, "kv_lengths": pages.lengths}
    return kernels.paged_attention(q, k_cache, v_cache, mask=kernels.causal_mask("cpu"), scale=0.2, **batch)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(6, 2, 64), (2, 2, 128), (2, 1, 256)])
def test_a_mixed_batch_attends_causally_and_never_reads_past_a_length(heads, kv_heads, size, dtype):
    pages = Pages((1, 1), (1, 128), (1, 129), (0, 5), (20, 140), (33, 33))
    q = strided(pages.tokens, heads, size, dtype=dtype)
    k, v = (strided(len(pages.slots), kv_heads, size, dtype=dtype) for _ in range(2))

    keys, values = (x.double().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    expected = [
        (((keys[seen] * query).sum(-1, keepdim=True) * 0.2).softmax(0) * values[seen]).sum(0)
        for query, seen in zip(q, pages.visible(), strict=True)
    ]
    assert_rounded(attend(q, k, v, pages), torch.stack(expected), dtype)


def test_a_prompt_may_be_longer_than_the_mask():
    q, k, v = torch.randn(3, 2200, 1, 64).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.float().transpose(0, 1) for x in (q, k, v)), is_causal=True, scale=0.2
    )
    assert_rounded(attend(q, k, v, Pages((2200, 2200))), expected.transpose(0, 1), torch.bfloat16)
