"""The int8 cache in every kind of step."""

from functools import partial

import pytest
import torch

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Files, Format, Weights
from ascend_zoo.layers import PagedCache
from ascend_zoo.layers.attention import int8 as int8_attention
from ascend_zoo.layers.attention.int8 import load_cache_scale
from ascend_zoo.parallel import Group, Mesh
from ascend_zoo.runtime.heads.drafting import NgramProposer
from tests.support.drafts import mtp_logits
from tests.support.engine import Engine, load, random_tokens, scored
from tests.support.families import check_drafts, check_mixed_batches, check_prefix_hits, last
from tests.support.miniatures import miniature, without_choices
from tests.support.quantized import Export
from tests.support.serving.server import assert_parity


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Export(miniature("qwen")).quantize_cache().write(tmp_path_factory.mktemp("c8") / "model")


def test_it_takes_half_the_memory(folder):
    narrow, wide = (Engine(*load(each)).runner.caches.block_bytes for each in (folder, miniature("qwen")))
    assert 2 * narrow == wide


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunked_prompts_beside_decodes(folder, dtype):
    check_mixed_batches(folder, dtype=dtype)


@pytest.mark.parametrize(("rank", "ranks", "head"), [(0, 2, 0), (1, 2, 1), (1, 4, 0), (2, 4, 1)])
def test_a_rank_takes_the_scales_of_its_own_key_head(folder, rank, ranks, head):
    layer, mesh = "model.layers.1.self_attn.v_proj", Mesh(tp=Group(rank, ranks))
    weights = (
        Weights(Format(), torch.bfloat16, 1, mesh, source=Files(folder), device=torch.device("cpu")) / layer
    )
    loaded, stored = load_cache_scale(weights, 2, 128), Export(folder).tensors
    assert loaded.step.float().equal(stored[f"{layer}.kv_cache_scale"].view(2, 128)[head])
    assert loaded.offset.float().equal(stored[f"{layer}.kv_cache_offset"].view(2, 128)[head])


def test_prefix_hits(folder):
    check_prefix_hits(folder)


def test_long_contexts_take_turns_in_a_scratch_cache_of_fixed_size(folder, monkeypatch):
    """Four prefills of two blocks each, and room for the five blocks of one longest request."""
    engine, prefix = Engine(*load(folder), prefix_caching=True, max_length=600), random_tokens(130, 0)
    engine.generate([prefix], 1)
    widened, widen = [], kernels.dequantize_blocks
    monkeypatch.setattr(int8_attention, "SCRATCH_BLOCKS", 1)
    monkeypatch.setattr(
        kernels, "dequantize_blocks", lambda *a: widened.append((len(a[1]), a[3])) or widen(*a)
    )
    prompts = [prefix + random_tokens(length, length) for length in (3, 9, 20, 5)]
    jobs = engine.generate(prompts, 8, scored(prompt_logprobs=None))
    assert set(widened) == {(4, 5)}
    assert_parity(folder, first=[job.sample for job in jobs[:2]], second=[job.sample for job in jobs[2:]])


def test_decodes_that_verify_drafts(folder):
    engine = Engine(load(folder)[0], NgramProposer(1, 3), drafts=3)
    prompts = [random_tokens(length, length, vocabulary=9) for length in (2, 120, 40)]
    jobs = engine.generate(prompts, 24)
    assert any(sum(job.accepted) for job in jobs) and any(engine.graph_rows)
    assert_parity(folder, decodes=[last(job, 24) for job in jobs])


def test_a_draft_with_an_int8_cache_of_its_own(tmp_path):
    """Later depths know their position only to within a window."""
    folder = without_choices(Export(miniature("qwen3_next")).quantize_cache().write(tmp_path / "model"))
    model, proposer = load(folder, mtp=True)
    assert all(cache.dtype == torch.int8 for cache in proposer.draft.find(PagedCache).values())
    check_drafts(model, proposer.draft, partial(mtp_logits, folder), lengths=[20])
