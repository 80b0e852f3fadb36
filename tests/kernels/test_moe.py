import pytest
import torch
from torch.nn import functional
from transformers import DeepseekV2Config, DeepseekV3Config, Qwen3MoeConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from ascend_zoo import kernels
from tests.kernels.operands import assert_quantized, assert_rounded, int8, strided

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_experts_per_tok": 6}
DEEPSEEK = {**SIZES, "n_routed_experts": 32, "n_group": 8, "topk_group": 3, "routed_scaling_factor": 2.5}


def assert_routes_as(router, **rule):
    router.requires_grad_(False).weight.normal_(std=0.2)
    logits, weights, ids = router(torch.randn(100, 64))
    actual_weights, actual_ids = kernels.route(logits, k=6, **rule)
    assert actual_ids.dtype == torch.int32
    zeros = torch.zeros_like(logits)
    torch.testing.assert_close(
        zeros.scatter(1, actual_ids.long(), actual_weights), zeros.scatter(1, ids, weights)
    )


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("mean_bias", [0.0, -2.0])
def test_deepseek_v3_routing_whatever_the_sign_of_the_bias(mean_bias, normalize):
    router = DeepseekV3TopkRouter(DeepseekV3Config(**DEEPSEEK, norm_topk_prob=normalize))
    bias = router.e_score_correction_bias.normal_(mean_bias, 0.3)
    groups = {"groups": 8, "keep_groups": 3, "group_score": "top2"}
    assert_routes_as(router, scoring="sigmoid", bias=bias, normalize=normalize, scale=2.5, **groups)


@pytest.mark.parametrize(
    ("method", "groups"), [("greedy", {}), ("group_limited_greedy", {"groups": 8, "keep_groups": 3})]
)
def test_deepseek_v2_routing(method, groups):
    router = DeepseekV2TopkRouter(DeepseekV2Config(**DEEPSEEK, topk_method=method))
    assert_routes_as(router, scoring="softmax", normalize=False, scale=2.5, **groups)


def test_qwen_routing():
    router = Qwen3MoeTopKRouter(Qwen3MoeConfig(**SIZES, num_experts=32, norm_topk_prob=True))
    assert_routes_as(router, scoring="softmax", normalize=True, scale=1.0)


# Experts 1 and 4 get no token.
IDS = torch.tensor([[3, 0], [0, 2], [2, 3], [3, 2], [0, 3]], dtype=torch.int32)


def test_float_experts_give_each_token_its_weighted_sum(dtype):
    x, w, weights = strided(5, 64, dtype=dtype), torch.randn(5, 64, 32).to(dtype), torch.rand(5, 2)
    rows, scale, counts, order = kernels.dispatch(x, IDS, 5, quantize=False)
    y = kernels.combine(kernels.grouped_matmul(rows, w, counts), order, weights)

    assert scale is None
    assert counts.tolist() == [3, 0, 3, 4, 0]
    expected = torch.einsum("tj,th,tjhn->tn", weights.double(), x.double(), w[IDS].double())
    assert_rounded(y, expected, dtype, roundings=2)


@pytest.mark.parametrize("width", [64, 10240 + 64])
def test_int8_experts_use_their_own_scales(width, dtype):
    x, w = strided(5, 64, dtype=dtype), int8(5, 64, width)
    w_scale = (torch.rand(5, width) / 100).bfloat16().float()
    rows, scale, counts, order = kernels.dispatch(x, IDS, 5, quantize=True)
    assert_quantized(rows[order], scale[order], x.double().repeat_interleave(2, 0))
    experts = IDS.flatten()
    expected = (
        (rows[order, None].double() @ w[experts].double())[:, 0] * scale[order, None] * w_scale[experts]
    )

    w = kernels.to_nz(w)
    y = kernels.grouped_int8_matmul(
        rows, scale, w, kernels.grouped_scale(w_scale, dtype), counts, dtype=dtype
    )
    assert_rounded(y[order], expected, dtype)

    # Past the fused operator's width, the product passes through the model's type.
    gate, up = (expected if width <= 10240 else y[order].double()).chunk(2, -1)
    y, y_scale = kernels.grouped_int8_swiglu(rows, scale, w, w_scale, counts, dtype=dtype)
    assert_quantized(y[order], y_scale[order], functional.silu(gate) * up)
