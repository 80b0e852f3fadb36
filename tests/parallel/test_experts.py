"""The three exchanges, the choice between them, and replicas with unequal numbers of tokens."""

from dataclasses import replace

import pytest
import torch

from ascend_zoo import kernels
from ascend_zoo.kernels.host import LimitError
from ascend_zoo.layers.moe.experts import choose_exchange
from ascend_zoo.parallel import Group, Layout
from tests.parallel import work
from tests.parallel.checks import check
from tests.support.families import NARROW
from tests.support.miniatures import miniature, reference
from tests.support.quantized import SCHEMES, Export

A2 = Layout(tp=2, expert_parallel=True)
A3 = replace(A2, hardware="a3")
WIDE = {"hidden_size": 1024, "num_hidden_layers": 1}  # the least that A3's fused exchange takes


def test_each_side_of_each_threshold():
    def choice(hardware, ranks=16, held=24, rows=100, captured=False):
        return choose_exchange(hardware, ranks, held, 100, rows, captured)

    assert choice("a2") == choice("a3") == choice("a3", ranks=2, held=128, captured=True) == "fused"
    assert choice("a2", ranks=8) == choice("a2", held=25) == choice("a2", rows=101) == "all_gather"
    assert (choice("a3", rows=101), choice("a3", rows=101, captured=True)) == ("all_to_all", "all_gather")


@pytest.mark.parametrize(
    ("hardware", "changes", "tokens"),
    [
        ("a2", {}, 256),
        ("a3", {}, 512),
        ("a2", {"buffer_mib": 200}, 56),  # (100 - 2) MiB / (16 * 8 * 14336)
        ("a3", {"buffer_mib": 200}, 26),  # 100 MiB / (256 * 14848 + 9 * 14336)
        ("a2", {"buffer_mib": 1}, 0),
        ("a2", {"ranks": 24}, 0),
        ("a2", {"hidden": 7200}, 0),
        ("a3", {"hidden": 1023}, 0),
        ("a3", {"k": 17}, 0),
        ("a3", {"experts": 1040}, 0),
    ],
)
def test_the_fused_exchanges_capacity_follows_the_vendors_limits(hardware, changes, tokens):
    v3 = {"ranks": 16, "experts": 256, "k": 8, "hidden": 7168, "buffer_mib": 4096}
    assert kernels.dispatch_capacity(hardware, **v3 | changes) == tokens


@pytest.mark.full
def test_the_fused_operators_at_a2s_limit(ranks):
    generator = torch.Generator().manual_seed(0)
    x, weights = (
        torch.randn(2, 256, 32, generator=generator).half(),
        torch.rand(2, 256, 3, generator=generator),
    )
    ids = torch.rand(2, 256, 4, generator=generator).topk(3).indices.int()
    active = torch.arange(256) < torch.tensor([[256], [200]])
    results, served = zip(*ranks.run(A2, work.round_trip, x, ids, weights, active, "a2"), strict=True)
    expected = x * (weights * (ids + 1)).sum(2, True)
    torch.testing.assert_close(torch.stack(results).float()[active], expected[active], rtol=2e-3, atol=1e-4)
    assert sum(served) == 3 * (256 + 200)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_padding_for_ranks_reaches_no_expert(ranks, sequence_parallel):
    folder, layout = miniature("qwen3_moe", **WIDE), replace(A3, dp=2, sequence_parallel=sequence_parallel)
    served = ranks.run(
        layout, work.rows_served, folder, [torch.ones(count, 1024).bfloat16() for count in (1, 7)]
    )
    assert sum(served) == (1 + 7) * reference(folder).config["num_experts_per_tok"]


@pytest.mark.parametrize(
    ("hardware", "tokens", "hidden", "experts", "message"),
    [
        ("a2", 257, 32, 4, "at most 256 tokens"),
        ("a3", 513, 1024, 4, "at most 512 tokens"),
        ("a2", 1, 48, 4, "hidden size"),
        ("a3", 1, 512, 4, "hidden size"),
        ("a3", 1, 1024, 5, "must divide"),
    ],
)
def test_the_fused_operators_refuse_more(hardware, tokens, hidden, experts, message):
    x, ids = torch.ones(tokens, hidden).half(), torch.zeros(tokens, 1).int()
    with pytest.raises(LimitError, match=message):
        kernels.send_to_experts(
            x, ids, torch.ones(tokens, dtype=torch.bool), experts, Group(0, 2), hardware, quantize=False
        )


def test_ranks_with_different_buffers_agree_on_the_smallest(ranks):
    assert ranks.run(A3, work.buffer_size, ["512", "300"]) == [300, 300]


@torch.no_grad()
def check_layer(ranks, layout, folder, passes, tolerance=0.02, **settings):
    """`passes` lists each replica's tokens, whether the pass is captured, and the exchange expected."""
    truth, generator = reference(folder), torch.Generator().manual_seed(0)
    layer = truth.model(torch.float32).model.layers[-1].mlp
    inputs = [
        (
            [
                torch.randn(count, truth.config["hidden_size"], generator=generator).bfloat16()
                for count in counts
            ],
            captured,
        )
        for counts, captured, _ in passes
    ]
    for rank, (results, exchanges) in enumerate(
        ranks.run(layout, work.moe_layer, folder, inputs, **settings)
    ):
        assert exchanges == [exchange for *_, exchange in passes]
        for result, (replicas, _) in zip(results, inputs, strict=True):
            expected = layer(replicas[rank // layout.tp].float()[None])[0]
            assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@torch.no_grad()
def test_every_token_routed_to_one_rank_takes_no_more_memory_than_start_up_measured(ranks):
    folder, generator = (
        miniature("qwen3_moe", **WIDE, num_experts_per_tok=2),
        torch.Generator().manual_seed(0),
    )
    layer, k = reference(folder).model().model.layers[0].mlp, reference(folder).config["num_experts_per_tok"]
    toward = 3 * layer.gate.weight[:k].sum(0) / layer.gate.weight[:k].std() / k
    inputs = [(toward + torch.randn(n, 1024, generator=generator) / 2).bfloat16() for n in (41, 40, 39, 1)]
    assert layer.gate(torch.cat(inputs).float())[2].max() < k  # the first rank's experts
    results = ranks.run(replace(A3, tp=1, dp=4), work.crowded, folder, inputs)
    assert 0 < results[0][1] <= 2 * 41 * k < 121 * k
    for x, (result, _, measured) in zip(inputs, results, strict=True):
        expected = layer(x.float()[None])[0]
        assert (
            (result - expected).norm(dim=1) / expected.norm(dim=1)
        ).max() < 0.02 and measured == 2 * 41 * k


# With a buffer of 1 MiB, a rank may send the fused exchange 10 of this model's tokens.
AROUND_CAPACITY = [
    ((1, 1), True, "fused"),
    ((20, 1), False, "fused"),
    ((3, 19), False, "fused"),
    ((21, 1), False, "all_to_all"),
    ((2, 21), False, "all_to_all"),
    ((21, 21), True, "all_gather"),
]


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("form", ["bf16", "w8a8"])
def test_unequal_replicas_with_scaling_and_a_shared_expert_6710_9036(ranks, form, sequence_parallel):
    folder, layout = miniature("deepseek_v3", form), replace(A3, dp=2, sequence_parallel=sequence_parallel)
    assert reference(folder).config["routed_scaling_factor"] == 2.5
    check_layer(ranks, layout, folder, AROUND_CAPACITY, 0.02 if form == "bf16" else 0.05, buffer_mib=1)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_unequal_replicas_that_gather(ranks, expert_parallel, sequence_parallel):
    layout = Layout(tp=2, dp=2, expert_parallel=expert_parallel, sequence_parallel=sequence_parallel)
    passes = [(counts, False, "all_gather") for counts in [(1, 1), (1, 9), (8, 3)]]
    check_layer(ranks, layout, miniature("qwen3_next"), passes)


EACH_EXCHANGE = [
    ((1, 2, 1), True, "fused"),
    ((1, 40, 2), False, "all_to_all"),
    ((40,) * 3, True, "all_gather"),
]


@pytest.mark.parametrize("table", [None, [[7], [4, 0, 6, 2], [5, 1, 3]]], ids=["in order", "shuffled"])
def test_eight_experts_on_three_ranks_by_a_table(ranks, table):
    layout = replace(A3, tp=1, dp=3)
    check_layer(ranks, layout, miniature("qwen3_moe", **WIDE), EACH_EXCHANGE, buffer_mib=1, table=table)


def test_more_ranks_than_experts(ranks):
    folder = miniature("qwen3_moe", num_experts=3, num_experts_per_tok=2, **WIDE)
    passes = [((1, 2), True, "fused"), ((1, 300), False, "all_to_all"), ((300, 3), True, "all_gather")]
    check_layer(ranks, replace(A3, dp=2), folder, passes, buffer_mib=1)


def test_ranks_whose_experts_get_no_token(ranks):
    """One token picks one expert, so three ranks have only undefined rows."""
    folder, layout = miniature("qwen3_moe", num_experts_per_tok=1, **WIDE), replace(A3, tp=4)
    check_layer(
        ranks, layout, folder, [((1,), False, "all_to_all"), ((1,), True, "all_gather")], buffer_mib=0
    )
    check_layer(ranks, layout, folder, [((1,), True, "fused")])


@pytest.mark.parametrize("kind", SCHEMES)
def test_each_scheme_in_each_exchange(ranks, tmp_path, kind):
    folder = (
        Export(miniature("qwen3_moe", **WIDE)).quantize(kind, r"experts.*_proj$").write(tmp_path / "model")
    )
    check_layer(ranks, replace(A3, tp=1, dp=3), folder, EACH_EXCHANGE, 0.08, buffer_mib=1)


@pytest.mark.parametrize(
    ("name", "form", "overrides", "layout", "exchanges"),
    [
        ("qwen3_next", "bf16", {}, A2, {"all_gather"}),
        ("deepseek_v3", "w8a8", NARROW, A2, {"all_gather"}),
        ("deepseek_v3", "w8a8", {}, A3, {"fused"}),
        ("qwen3_moe", "bf16", {}, A3, {"all_to_all", "all_gather"}),
    ],
)
def test_whole_models_6710_9036(ranks, name, form, overrides, layout, exchanges):
    assert check(ranks, layout, miniature(name, form, **overrides)).exchanges == exchanges
