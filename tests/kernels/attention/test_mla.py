import pytest
import torch
from torch.nn import functional
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

from ascend_zoo import kernels
from tests.kernels.operands import Pages, angles, assert_quantized, assert_rounded, int8, strided

BF16 = torch.bfloat16
EPS = 0.25


def test_separate_operators_match_transformers(dtype):
    q, kv, weight = strided(3, 4, 64, dtype=dtype), strided(3, 576, dtype=dtype), torch.randn(512).to(dtype)
    cos, sin = angles(3, 64, dtype)
    latents, ropes = torch.zeros(2, 128, 1, 512, dtype=dtype), torch.zeros(2, 128, 1, 64, dtype=dtype)

    kernels.write_latent(kv, weight, cos, sin, latents, ropes, torch.tensor([255, 0, 130]), EPS)

    q_rope, k_rope = apply_rotary_pos_emb_interleave(*(x.float() for x in (q, kv[:, None, 512:], cos, sin)))
    latent = functional.rms_norm(kv[:, None, :512].float(), (512,), weight.float(), EPS)
    assert_rounded(kernels.rope_interleaved(q, cos, sin), q_rope, dtype)
    for cache, rows in ((latents, latent), (ropes, k_rope)):
        expected = torch.zeros(cache.shape)
        expected[[1, 0, 1], [127, 0, 2]] = rows
        assert_rounded(cache, expected, dtype)


class Projection:
    def __init__(self, k, n, quantized):
        weight = (torch.randn(n, k) * torch.rand(n, 1) * 2 / k**0.5).bfloat16()
        self.weight, self.scale = kernels.quantize_dynamic(weight) if quantized else (weight, None)
        self.nz = kernels.to_nz(self.weight.T)

    def __call__(self, x):
        if self.scale is None:
            return kernels.linear(x, self.weight, None)
        x, scale = kernels.quantize_dynamic(x)
        return kernels.int8_matmul(x, self.nz, self.scale, token_scale=scale, dtype=BF16)


@pytest.mark.parametrize(("int8_down", "int8_up"), [(False, False), (False, True), (True, True)])
def test_the_fused_prolog_and_the_separate_operators_agree(int8_down, int8_up):
    x, (cos, sin), slots = strided(5, 1024), angles(5, 64, BF16), torch.tensor([255, 0, 130, 7, 8])
    dq, dkv = Projection(1024, 1536, int8_down), Projection(1024, 576, int8_down)
    uq, w_uk = Projection(1536, 2 * 192, int8_up), torch.randn(2, 128, 512).bfloat16()
    q_norm, kv_norm = torch.randn(1536).bfloat16(), torch.randn(512).bfloat16()
    fused, separate = ([torch.zeros(2, 128, 1, size, dtype=BF16) for size in (512, 64)] for _ in range(2))

    c_q = kernels.rms_norm(dq(x), q_norm, EPS)
    q_nope, q_rope = uq(c_q).view(5, 2, 192).split([128, 64], -1)
    kernels.write_latent(dkv(x), kv_norm, cos, sin, *separate, slots, EPS)
    expected = kernels.head_matmul(q_nope, w_uk), kernels.rope_interleaved(q_rope, cos, sin), c_q

    x, x_scale = kernels.quantize_dynamic(x) if int8_down else (x, None)
    actual = kernels.mla_prolog(
        x, x_scale=x_scale, w_dq=dq.nz, w_uq=uq.nz, w_dkv=dkv.nz, w_uk=w_uk,
        dq_scale=dq.scale, uq_scale=uq.scale, dkv_scale=dkv.scale, q_norm=q_norm, kv_norm=kv_norm,
        cos=cos, sin=sin, latent_cache=fused[0], rope_cache=fused[1], slots=slots, eps=EPS,
    )  # fmt: skip

    # The fused operator quantizes c_q before it is rounded to bf16, which moves some values by an int8 step.
    for one, other in zip((*actual, *fused), (*expected, *separate), strict=True):
        assert_rounded(one, other, BF16, roundings=4 if int8_up else 1)


@pytest.mark.parametrize(
    ("sizes", "fits"),
    [
        ((7168, 1536, 128, 128, BF16), True),
        ((1024, 1536, 1, 128, BF16), True),
        ((7168, 1536, 128, 128, torch.float16), False),
        ((512, 1536, 4, 128, BF16), False),
        ((2048, 512, 16, 128, BF16), False),
        ((7168, 1536, 6, 128, BF16), False),
        ((7168, 1536, 4, 64, BF16), False),
    ],
)
def test_which_models_fit_the_prolog(sizes, fits):
    assert kernels.mla_prolog_fits(*sizes) is fits


def filled(pages, size, dtype):
    rows, cache = torch.randn(len(pages.slots), size).to(dtype), pages.empty(1, size, dtype)
    kernels.write_rows(cache, rows, pages.slots)
    return rows.double(), cache


@pytest.mark.parametrize("count", [16, 2048])
def test_the_indexer_picks_the_best_earlier_positions(count, dtype):
    # 64 heads make the twin split the longest sequence's queries.
    pages = Pages((1, 1), (1, 129), (0, 5), (20, 20), (70, 1000))
    keys, cache = filled(pages, 128, dtype)
    q, weights = strided(pages.tokens, 64, 128, dtype=dtype), strided(pages.tokens, 64, dtype=dtype)

    indices = kernels.lightning_indexer(q, cache, weights, count=count, **pages.on_device())

    assert (indices.shape, indices.dtype) == ((pages.tokens, 1, count), torch.int32)
    for chosen, query, weight, seen in zip(indices[:, 0].tolist(), q, weights, pages.visible(), strict=True):
        scores = (keys[seen] @ query.double().T).relu() @ weight.double()
        valid = min(count, len(scores))
        assert sorted(chosen[:valid]) == sorted(scores.topk(valid).indices.tolist())
        assert chosen[valid:] == [-1] * (count - valid)


def test_sparse_attention_reads_the_chosen_positions_only(dtype):
    pages = Pages((1, 1), (1, 129), (0, 5), (20, 20), (40, 1000))
    (latents, latent_cache), (ropes, rope_cache) = filled(pages, 512, dtype), filled(pages, 64, dtype)
    q = strided(pages.tokens, 128, 576, dtype=dtype)
    indices, expected = torch.full((pages.tokens, 1, 12), -1, dtype=torch.int32), []
    for token, seen in enumerate(pages.visible()):
        chosen = torch.randperm(seen.stop - seen.start)[:12]
        indices[token, 0, : len(chosen)] = chosen
        keys = torch.cat([latents[seen][chosen], ropes[seen][chosen]], 1)
        expected.append((q[token].double() @ keys.T * 0.07).softmax(-1) @ keys[:, :512])

    y = kernels.sparse_attention(
        q[..., :512], q[..., 512:], latent_cache, rope_cache, indices, scale=0.07, **pages.on_device()
    )
    assert_rounded(y, torch.stack(expected), dtype)


def parts_of(rows, dtype):
    """The vendor's row: 512 int8 values, then 64 rotary ones in 16 bits, then 4 float32 scales."""
    return rows[:, :512].reshape(-1, 128), rows[:, 512:640].view(dtype), rows[:, 640:].view(torch.float32)


@pytest.mark.parametrize(("dtype", "fused"), [(BF16, False), (torch.float16, False), (BF16, True)])
def test_both_prologs_write_the_vendors_int8_rows(dtype, fused):
    x, dkv, (cos, sin) = strided(3, 1024), Projection(1024, 576, False), angles(3, 64, dtype)
    weight = (torch.randn(4, 128) * torch.tensor([[1], [30], [0.1], [4]])).flatten().to(dtype)
    cache, slots, kv = (
        torch.zeros(2, 128, 1, 656, dtype=torch.int8),
        torch.tensor([255, 0, 130]),
        dkv(x).to(dtype),
    )

    if fused:
        uq = Projection(1536, 192, True)
        kernels.mla_prolog(
            x, w_dq=Projection(1024, 1536, False).nz, w_uq=uq.nz, uq_scale=uq.scale, w_dkv=dkv.nz,
            w_uk=torch.ones(1, 128, 512, dtype=BF16), q_norm=torch.ones(1536, dtype=BF16), kv_norm=weight,
            cos=cos, sin=sin, latent_cache=cache, rope_cache=x[:0], clip=torch.ones(1), slots=slots, eps=EPS,
        )  # fmt: skip
    else:
        kernels.write_latent(kv, weight, cos, sin, cache, kv[:0], slots, EPS)

    rotary = kv[:, None, 512:].float()
    latent = functional.rms_norm(kv[:, :512].float(), (512,), weight.float(), EPS)
    values, ropes, scales = parts_of(cache.view(-1, 656)[slots], dtype)
    assert_quantized(values, scales.flatten(), (latent if fused else latent.to(dtype)).view(-1, 128))
    assert_rounded(
        ropes, apply_rotary_pos_emb_interleave(rotary, rotary, cos.float(), sin.float())[1][:, 0], dtype
    )
    assert cache.any(-1).sum() == 3


def test_sparse_attention_reads_the_vendors_int8_rows(dtype):
    pages = Pages((1, 129), (0, 5), (20, 20))
    rows, cache = int8(len(pages.slots), 656), torch.full((pages.table.numel(), 128, 1, 656), -1).char()
    values, ropes, scales = parts_of(rows, dtype)
    keys = torch.cat([(values * scales.uniform_(0, 0.03).reshape(-1, 1)).view(-1, 512), ropes.normal_()], 1)
    kernels.write_rows(cache, rows, pages.slots)
    q = strided(pages.tokens, 4, 576, dtype=dtype)
    indices, expected = torch.full((pages.tokens, 1, 12), -1, dtype=torch.int32), []
    for token, seen in enumerate(pages.visible()):
        chosen = torch.randperm(seen.stop - seen.start)[:12]
        indices[token, 0, : len(chosen)], own = chosen, keys[seen][chosen].double()
        expected.append((q[token].double() @ own.T * 0.07).softmax(-1) @ own[:, :512])

    y = kernels.sparse_attention(*q.split(512, -1), cache, q[:0], indices, scale=0.07, **pages.on_device())
    assert_rounded(y, torch.stack(expected), dtype)


def test_the_int8_indexer_ranks_by_the_vendors_formula(dtype):
    """Σₕ w · relu(query scale · key scale · q · k). These queries quantize exactly, at scales far apart."""
    pages = Pages((1, 200), (0, 5), (20, 20), (3, 140))
    k, k_scales = int8(len(pages.slots), 128), (torch.rand(len(pages.slots), 1) + 0.1).half()
    q, q_scales = int8(pages.tokens, 8, 128).clamp(min=-127), 2.0 ** -torch.randint(8, (pages.tokens, 8, 1))
    q[..., 0], w = 127, torch.randn(pages.tokens, 8).to(dtype)
    keys, scales = int8(pages.table.numel(), 128, 1, 128), pages.empty(1, 1, torch.float16)
    kernels.write_rows(keys, k, pages.slots)
    kernels.write_rows(scales, k_scales, pages.slots)

    given = (q * q_scales).to(dtype)
    chosen = kernels.lightning_indexer(given, keys, w, count=12, key_scales=scales, **pages.on_device())

    for token, seen in enumerate(pages.visible()):
        by_head = (q_scales[token] * k_scales[seen].T) * (q[token].double() @ k[seen].double().T)
        best = (w[token].double() @ by_head.relu()).argsort(descending=True, stable=True)[:12].tolist()
        assert chosen[token, 0].tolist() == best + [-1] * (12 - len(best))
