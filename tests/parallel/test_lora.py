"""Adapters on experts that replicas share, and whole weights that ranks split."""

import pytest

from ascend_zoo.parallel import Layout
from tests.lora import work
from tests.support.adapters import V4_MODULES, V4_PARAMETERS, adapter, assert_adapted
from tests.support.families import NARROW, V4_WITHOUT_CHOICES
from tests.support.miniatures import miniature, without_choices


@pytest.mark.parametrize(
    "layout",
    [Layout(dp=2, expert_parallel=True), pytest.param(Layout(dp=2, tp=2), marks=pytest.mark.full)],
    ids=str,
)
def test_each_replica_has_its_own_adapters(ranks, layout):
    base = without_choices(miniature("qwen3_moe"))
    first, second = adapter(base, "all", "all-linear", r=8), adapter(base, "all", "down_proj", r=8)
    third = adapter(base, "all", "gate", r=8)
    for samples in ranks.run(layout, work.as_replicas, base, [[first, None], [second, third, first]])[
        :: layout.tp
    ]:
        assert_adapted(base, samples)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek_v3", {"target_modules": "all-linear", "r": 8}),
        (
            "qwen2",
            {
                "modules_to_save": ["input_layernorm", "lm_head", "embed_tokens"],
                "use_dora": True,
                "bias": "all",
            },
        ),
        ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["o_proj", "k_proj"]}),
    ],
)
def test_tensor_and_sequence_parallelism(ranks, name, settings):
    base = without_choices(miniature(name, **NARROW if "deepseek" in name else {}))
    layout, folders = Layout(tp=2, sequence_parallel=True), [adapter(base, "all", **settings), None, None]
    assert_adapted(base, ranks.run(layout, work.generate, base, folders, True)[1])


@pytest.mark.full
def test_deepseek_v4_where_two_ranks_share_each_group_of_heads(ranks):
    """Both then read the same columns of o_b_proj, and only one may add its bias."""
    base = miniature("deepseek_v4", **V4_WITHOUT_CHOICES)
    factors = adapter(base, "all", V4_MODULES, r=8, target_parameters=V4_PARAMETERS)
    norms = ["input_layernorm", "post_attention_layernorm", "model.norm"]
    whole = adapter(base, "all", "o_b_proj", lora_bias=True, modules_to_save=norms)
    layout = Layout(tp=4, sequence_parallel=True)
    assert_adapted(base, ranks.run(layout, work.generate, base, [whole, None, factors, None], True)[1])
