"""Sequence parallelism. Steps have odd numbers of tokens, and fewer tokens than ranks."""

import pytest
import torch

from ascend_zoo.parallel import Layout
from tests.parallel import work
from tests.parallel.checks import check
from tests.support.families import NARROW
from tests.support.miniatures import miniature, reference, without_choices
from tests.support.quantized import Export

SP = Layout(tp=2, sequence_parallel=True)
HEADS = {"num_attention_heads": 8, "head_dim": 64}  # so that o_proj is deep enough to fuse
PRODUCTS = {"qkv", "o_proj", "gate_up", "down_proj"}


@pytest.mark.parametrize(("kind", "fused"), [(None, PRODUCTS), ("W8A8_DYNAMIC", PRODUCTS), ("W8A8", set())])
def test_products_fuse_where_the_scheme_allows(ranks, tmp_path, kind, fused):
    folder = miniature("qwen", **HEADS)
    folder = Export(folder).quantize(kind).write(tmp_path / "model") if kind else folder
    assert check(ranks, SP, folder).fused == fused


@pytest.mark.full
def test_biased_and_shallow_products_do_not_fuse(ranks, tmp_path):
    folder = Export(miniature("qwen2")).quantize("W8A8_DYNAMIC").write(tmp_path / "model")
    assert check(ranks, Layout(tp=4, sequence_parallel=True), folder).fused == {"gate_up"}


def test_uneven_shards_do_not_fuse(ranks):
    """down_proj is 256 deep on one rank, which could fuse, and 240 on the other, which could not."""
    assert check(ranks, SP, miniature("qwen", intermediate_size=496, **HEADS)).fused == {"qkv", "o_proj"}


@pytest.mark.parametrize(("name", "overrides"), [("qwen3_next", {}), ("deepseek_v3_2", NARROW)])
@pytest.mark.full
def test_recurrent_and_latent_attention_with_experts(ranks, name, overrides):
    check(
        ranks,
        Layout(tp=2, sequence_parallel=True, expert_parallel=True, hardware="a3"),
        miniature(name, **overrides),
    )


@torch.no_grad()
def test_a_stage_hands_on_whole_rows_and_taps(ranks):
    folder, tokens = miniature("qwen", **HEADS), [5, 6, 7, 8, 9]
    states = (
        reference(folder)
        .model(torch.float32)(torch.tensor([tokens]), output_hidden_states=True)
        .hidden_states
    )
    expected = torch.cat([states[1][0], states[0][0]], 1)
    for onward in ranks.run(SP, work.first_stage, folder, tokens):
        assert ((onward - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.mark.full
def test_mtp_takes_whole_states(ranks):
    layout = Layout(tp=2, sequence_parallel=True, expert_parallel=True)
    ranks.run(layout, work.mtp, without_choices(miniature("deepseek_v3", **NARROW)))
