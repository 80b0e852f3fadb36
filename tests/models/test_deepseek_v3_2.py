import numpy as np
import pytest
import torch

from ascend_zoo.models.deepseek_v2.mla import FusedProlog
from ascend_zoo.models.deepseek_v3_2.model import LightningIndexer
from tests.support.engine import Engine, Unrecorded, load, random_tokens, scored
from tests.support.miniatures import miniature, reference, widened
from tests.support.parity import LIMIT, Sample, measure
from tests.support.paths import FIXTURES
from tests.support.reference import chosen_positions

NARROW = {"hidden_size": 256, "q_lora_rank": 128}


def dynamic(layers):
    return {"miniature": {"w8a8": {"W8A8_DYNAMIC": rf"\.({layers}|gate|up|down)_proj"}}}


@pytest.mark.parametrize(
    ("form", "overrides", "fp8_weights", "fused"),
    [
        ("bf16", {}, "int8", True),
        ("bf16", NARROW, "int8", False),
        ("fp8", {}, "int8", True),
        ("fp8", {}, "bf16", True),
        ("w8a8", {}, "int8", False),
        ("w8a8", dynamic("q_a|q_b|kv_a|o"), "int8", True),
        ("w8a8", dynamic("q_b|o"), "int8", True),
    ],
    ids=["bf16", "narrow", "fp8", "fp8-widened", "static", "dynamic", "dynamic-query"],
)
def test_parity_on_each_side_of_index_topk(form, overrides, fp8_weights, fused):
    folder = miniature("deepseek_v3_2", form, **overrides)
    model, _ = load(folder, fp8_weights=fp8_weights)
    assert bool(model.find(FusedProlog)) == fused
    short, long = Engine(model).generate([random_tokens(40, 0), random_tokens(250, 1)], 12)
    late = Sample(long.tokens, long.sample.logprobs[130:])
    folder = widened(folder) if fp8_weights == "bf16" else folder
    for sample in (short.sample, late):
        parity = measure(reference(folder), [sample])
        print("PARITY", form, fp8_weights, overrides, parity)
        assert parity.score <= LIMIT


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(lambda: miniature("deepseek_v3_2"), id="fused"),
        pytest.param(lambda: miniature("deepseek_v3_2", **NARROW), id="separate"),
        pytest.param(lambda: miniature("deepseek_v3_2", "fp8"), id="fp8"),
        pytest.param(lambda: FIXTURES / "deepseek_v32-w8a8", id="modelslim", marks=pytest.mark.shared),
    ],
)
def test_the_indexer_chooses_transformers_positions_in_chunks_on_a_hit_and_in_decode(folder):
    model, _ = load(folder())
    engine, prompt = Engine(model, device=Unrecorded(), prefix_caching=True), random_tokens(290, 2)
    indexers = list(model.find(LightningIndexer).values())
    chosen = {indexer: {} for indexer in indexers}

    def record(indexer, arguments, result):
        for position, row in zip(arguments[2].positions.tolist(), result[:, 0].tolist(), strict=True):
            chosen[indexer][position] = set(row) - {-1}

    for indexer in indexers:
        indexer.register_forward_hook(record)
    engine.generate([prompt[:200]], 1)
    (job,) = engine.generate([prompt], 10, scored(prompt_logprobs=None))
    assert job.hit == 128

    expected = chosen_positions(reference(folder()), job.tokens[:-1])
    for indexer, theirs in zip(indexers, expected, strict=True):
        ours = [chosen[indexer][position] for position in range(len(theirs))]
        assert ours[:64] == theirs[:64] == [set(range(count)) for count in range(1, 65)]
        assert all(len(row) == 64 and max(row) <= position for position, row in enumerate(ours[64:], 64))
        # Rounding swaps a few near the cut. Interleaved pairs would leave about half in common.
        common = np.array([len(a & b) for a, b in zip(ours, theirs, strict=True)][130:]) / 64
        print("PARITY positions in common", common.mean(), common.min())
        assert common.mean() > 0.94 and np.quantile(common, 0.05) > 0.85


def test_a_step_of_1100_tokens_with_drafts():
    folder = miniature("deepseek_v3_2", **NARROW)
    engine = Engine(*load(folder, mtp=True), drafts=2, max_tokens=1100)
    jobs = engine.generate([random_tokens(275, seed) for seed in range(4)], 3)
    assert engine.graph_rows[:2] == [0, 4]
    assert measure(reference(folder), [job.sample for job in jobs[::3]]).score <= LIMIT


def test_drafting_up_to_the_length_limit_stays_out_of_other_blocks():
    folder = miniature("deepseek_v3_2", **NARROW)
    engine = Engine(*load(folder, mtp=True), drafts=3, max_length=128)
    jobs = engine.generate([random_tokens(120, seed) for seed in range(2)], 20)
    assert [len(job.tokens) for job in jobs] == [128, 128]
    assert measure(reference(folder), [job.sample for job in jobs]).score <= LIMIT
    assert not torch.stack([cache.pages[0].any() for cache in engine.runner.caches.paged.values()]).any()
