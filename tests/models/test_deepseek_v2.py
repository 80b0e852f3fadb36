"""DeepSeek V2, V2-Lite, V3 and Kimi K2 against transformers."""

import json

import pytest
import torch
from transformers import PreTrainedConfig

from ascend_zoo import kernels
from ascend_zoo.checkpoint import BuildContext, CheckpointError, Format
from ascend_zoo.models.deepseek_v2 import attention
from ascend_zoo.models.deepseek_v2.mla import FusedProlog
from ascend_zoo.models.deepseek_v2.model import DeepseekV3ForCausalLM
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.loading import Loader
from tests.support.engine import POSITIONS, Engine, load, plan, random_tokens, scored
from tests.support.families import (
    NARROW,
    check_fixture,
    check_form,
    check_mixed_batches,
    check_prefix_hits,
    last,
)
from tests.support.miniatures import miniature
from tests.support.paths import FIXTURES
from tests.support.serving.server import assert_parity


@pytest.fixture
def v3():
    return miniature("deepseek_v3", **NARROW)


@pytest.mark.parametrize("form", ["bf16", "fp8", "w8a8"])
@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v2_lite", "deepseek_v3"])
def test_parity(name, form):
    check_form(name, form, **NARROW if name == "deepseek_v3" else {})


@pytest.mark.parametrize("int8", [None, "q_b_proj", "(q_a|q_b|kv_a)_proj"])
def test_prefills_share_the_fused_prologs_weights(int8):
    recipe = {"miniature": {"w8a8": {"W8A8_DYNAMIC": int8}}} if int8 else {}
    folder = miniature("deepseek_v3", "w8a8" if int8 else "bf16", num_hidden_layers=1, **recipe)
    model, _ = load(folder)
    assert model.find(FusedProlog)
    jobs = Engine(model, max_tokens=32).generate([random_tokens(n, n) for n in (5, 45)], 16)
    assert_parity(folder, prompts=[job.sample for job in jobs], decodes=[last(job, 16) for job in jobs])


def test_float16(v3):
    check_mixed_batches(v3, dtype=torch.float16)


@pytest.mark.shared
@pytest.mark.parametrize("name", ["deepseek_v2-w8a8", "deepseek_v3-w8a8"])
def test_modelslim_exports(name):
    check_fixture(FIXTURES / name)


def test_kimi_k2_with_its_own_config_class():
    class KimiConfig(PreTrainedConfig):
        model_type = "kimi_k2"

        def __init__(self, **settings):
            super().__init__()
            vars(self).update(settings)

    folder = miniature("deepseek_v3", n_group=1, topk_group=1, num_nextn_predict_layers=0, **NARROW)
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    model = DeepseekV3ForCausalLM(KimiConfig(**settings))
    Loader([model], BuildContext(Format(), torch.bfloat16, POSITIONS, Mesh())).load(
        folder, torch.device("cpu")
    )
    assert model.mtp() is None
    assert_parity(folder, all=[job.sample for job in Engine(model).generate([random_tokens(120, 0)])])


def test_prefix_hits(v3):
    check_prefix_hits(v3)


def test_context_is_expanded_in_bounded_chunks_that_span_requests(v3, monkeypatch):
    """One step holds a decode, and prefills with cached context around one with none."""
    monkeypatch.setattr(attention, "CHUNK", 50)
    engine, prefix = Engine(*load(v3), prefix_caching=True, max_tokens=160), random_tokens(130, 0)
    engine.generate([prefix], 1)
    chunks, attend = [], kernels.packed_attention

    def spy(*operands, mask, key_ends, **rest):
        chunks.extend([key_ends] * (mask is None))
        return attend(*operands, mask=mask, key_ends=key_ends, **rest)

    monkeypatch.setattr(kernels, "packed_attention", spy)
    prompts = [[7], prefix + random_tokens(30, 1), random_tokens(30, 2), prefix + random_tokens(40, 3)]
    jobs = engine.generate(prompts, 24, scored(prompt_logprobs=None, temperature=1.0, seed=0))
    assert chunks == [[50], [50], [28, 29, 50], [50], [50], [7]] * 2
    assert_parity(v3, **{job.id: [job.sample] for job in jobs})


def test_decodes_cross_yarns_original_length_in_a_graph(v3):
    engine = Engine(*load(v3))
    short, long = (engine.generate([random_tokens(n, n)], 20)[0] for n in (60, 200))
    assert engine.graph_rows.count(1) >= 38
    assert_parity(v3, crossing=[last(short, 16)], beyond=[last(long, 20)])


def test_a_graphs_padding_rows_touch_no_live_block(v3):
    engine = Engine(*load(v3), graph_sizes=[4])
    jobs = [engine.add(random_tokens(20, wanted), wanted) for wanted in (2, 4, 8, 30)]
    for _ in range(12):
        engine.step()
    jobs.append(engine.add(random_tokens(20, 5), 16))
    engine.drain()
    assert set(engine.graph_rows) == {0, 4}
    assert_parity(v3, all=[job.sample for job in jobs], long=[last(jobs[3], 20)], fifth=[last(jobs[4], 16)])


def test_prompts_no_longer_than_a_draft_step(v3):
    engine = Engine(*load(v3, mtp=True), drafts=3)
    jobs = [engine.generate([random_tokens(length, length)], 12)[0] for length in range(1, 6)]
    assert_parity(v3, **{job.id: [job.sample] for job in jobs})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2_lite", "v_head_dim", 256),
    ],
)
def test_settings_that_it_lacks_are_refused(name, key, value):
    with pytest.raises(CheckpointError, match=key):
        plan(miniature(name), **{key: value})
