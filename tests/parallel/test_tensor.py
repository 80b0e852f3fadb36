"""Tensor parallelism: real processes over gloo, against transformers."""

from itertools import product

import pytest
import torch

from ascend_zoo.layers import RowLinear
from ascend_zoo.parallel import Group, Heads, Layout, Mesh
from tests.parallel import work
from tests.parallel.checks import check
from tests.support.engine import load, plan
from tests.support.families import NARROW
from tests.support.miniatures import miniature, without_choices
from tests.support.paths import FIXTURES
from tests.support.quantized import SCHEMES, Export

TP2, TP4 = Layout(tp=2), Layout(tp=4)
FAMILIES = {
    **{
        name: {} for name in ("llama", "qwen2", "qwen", "qwen3_moe", "qwen3_next", "deepseek_v2_lite", "glm5")
    },
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v3_2"), NARROW),
}
# SmolLM2's heads, a vocabulary that nothing divides, and 33 tiles of width
ODD = {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 515,
    "intermediate_size": 528,
    "hidden_size": 288,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(ranks, name):
    check(ranks, TP2, miniature(name, **FAMILIES[name]))


def test_the_fused_prolog_and_the_indexer_in_w8a8(ranks):
    check(ranks, TP2, miniature("deepseek_v3_2", "w8a8"))


def test_fp8_shards_that_start_inside_a_block(ranks):
    check(ranks, TP2, miniature("qwen3_moe", "fp8"))


def test_more_ranks_than_key_heads_4461(ranks):
    check(ranks, TP4, miniature("qwen3_moe"))


@pytest.mark.parametrize("layout", [TP2, TP4], ids=["padded key heads", "uneven query heads"])
def test_heads_vocabulary_and_width_that_do_not_divide(ranks, layout):
    check(ranks, layout, miniature("llama", **ODD))


def test_padded_heads_in_static_int8_with_an_int8_cache(ranks, tmp_path):
    export = Export(miniature("llama", **ODD)).quantize("W8A8").quantize_cache()
    check(ranks, TP2, export.write(tmp_path / "model"))


@pytest.mark.full
def test_padded_recurrent_and_gated_heads(ranks):
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    check(ranks, TP2, miniature("qwen3_next", num_attention_heads=6, num_key_value_heads=3, **heads))


@pytest.mark.parametrize("kind", SCHEMES)
def test_each_scheme_with_biases_that_must_count_once(ranks, tmp_path, kind):
    export = Export(miniature("qwen3_moe")).add_biases(r"norm$|self_attn\.._proj$")
    check(ranks, TP2, export.quantize(kind).write(tmp_path / "model"))


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3_2",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("qwen3_next", "deepseek_v3", "glm5")),
    ],
)
def test_mtp_logits(ranks, name):
    ranks.run(TP2, work.mtp, without_choices(miniature(name, **FAMILIES[name])))


@pytest.mark.parametrize("layout", [TP2, Layout(tp=2, sequence_parallel=True)], ids=["plain", "sequence"])
@pytest.mark.full
def test_eagle3_logits(ranks, layout):
    ranks.run(layout, work.eagle3, miniature("llama", num_hidden_layers=6), miniature("llama_eagle3"))


@pytest.mark.shared
@pytest.mark.full
def test_every_modelslim_fixture(ranks):
    folders = sorted(file.parent for file in FIXTURES.glob("*/expected.json"))
    assert len(folders) >= 14
    for folder in folders:
        ranks.run(TP2, work.fixture, folder, dtype=torch.float16 if "fp16" in folder.name else torch.bfloat16)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_a_rank_reads_and_holds_only_its_shard(ranks, expert_parallel):
    folder, layout = miniature("qwen3_moe"), Layout(tp=2, expert_parallel=expert_parallel)
    stored = {name: tensor.nbytes for name, tensor in Export(folder).tensors.items()}
    replicated = {name for name in stored if name.endswith(("norm.weight", "mlp.gate.weight"))}
    (first, asked), (second, _) = ranks.run(layout, work.bytes_read, folder)
    # A shard of columns is copied out of a map, which the system does not count as a read.
    mapped = ("o_proj.weight",) if expert_parallel else ("o_proj.weight", "down_proj.weight")
    assert asked == pytest.approx(
        sum(size for name, size in first.items() if not name.endswith(mapped)), rel=0.1
    )
    for name, size in stored.items():
        halves = [0, size] if expert_parallel and ".experts." in name else [size // 2] * 2
        assert sorted([first.get(name, 0), second.get(name, 0)]) == (
            [size] * 2 if name in replicated else halves
        )
    saved = plan(folder).device_bytes - plan(folder, mesh=Mesh.of(layout)).device_bytes
    assert saved == sum(stored[name] for name in stored.keys() - replicated) // 2


def test_every_query_head_counts_once_and_meets_its_own_key_head():
    for keys, group, size in product(range(1, 9), range(1, 8), range(1, 17)):
        if size > keys * group:
            continue
        counted, held = [], set()
        for ranks in (Group(rank, size) for rank in range(size)):
            computed, own = Heads(keys * group, keys).split(ranks)
            mine = range(keys)[ranks.share(keys)]
            assert own and own == computed[: len(own)]
            assert [head // group for head in computed] == [
                key for key in mine for _ in range(len(computed) // len(mine))
            ]
            counted += own
            held.add(len(mine))
        assert counted == list(range(keys * group)) and len(held) == 1


@pytest.mark.parametrize(
    ("name", "overrides", "layout", "message"),
    [
        ("llama", {}, Layout(tp=8), "4 heads .* --tensor-parallel-size of at most 4"),
        ("qwen3_next", {}, TP4, "2 heads .* at most 2"),
        ("qwen3_moe", {}, Layout(tp=4, dp=4), "--enable-expert-parallel.* at most 8"),
        (
            "deepseek_v2_lite",
            {"num_attention_heads": 8, "num_key_value_heads": 8},
            Layout(tp=3),
            "power of two",
        ),
    ],
)
def test_an_impossible_split_is_refused_while_planning(name, overrides, layout, message):
    with pytest.raises(ValueError, match=message):
        plan(miniature(name), mesh=Mesh.of(layout), **overrides)


@pytest.mark.parametrize("tp", [2, 4])
def test_fp8_becomes_the_same_int8_at_every_size(tp):
    def down_proj(mesh):
        return (
            load(miniature("qwen", "fp8"), mesh=mesh)[0]
            .find(RowLinear)["model.layers.0.mlp.down_proj"]
            .method
        )

    whole, parts = down_proj(Mesh()), [down_proj(Mesh.of(Layout(tp=tp), rank)) for rank in range(tp)]
    assert torch.cat([part.weight for part in parts]).equal(whole.weight)
    assert all(part.scale.equal(whole.scale) for part in parts)
