"""Adapters on what only DeepSeek V4 has, against PEFT."""

import re
from functools import partial

import pytest

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.adapter import read_adapter
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.device import Device
from tests.lora.work import HOT, LIMITS, generate
from tests.support.adapters import V4_MODULES, V4_PARAMETERS, adapter, altered, assert_adapted, versioned
from tests.support.engine import Engine, load, random_tokens
from tests.support.families import V4_WITHOUT_CHOICES
from tests.support.miniatures import miniature

alone = partial(generate, Mesh(), Device())
full = pytest.mark.full


@pytest.fixture(scope="module")
def base():
    return miniature("deepseek_v4", **V4_WITHOUT_CHOICES)


def test_every_linear_layer_with_drafts_and_entries_of_both_kinds(base):
    folder = adapter(base, "all", V4_MODULES, r=8, target_parameters=V4_PARAMETERS)
    engine = Engine(*load(base, mtp=True, lora=LIMITS), drafts=1, max_tokens=90)
    jobs = {
        each: engine.add(random_tokens(n, n), 12, HOT, versioned(each))
        for each, n in [(None, 9), (folder, 125)]
    }
    engine.drain()
    assert engine.graph_rows[-1]
    assert_adapted(base, {each: [job.sample] for each, job in jobs.items()})


@full
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": [], "target_parameters": ["o_a_proj.weight"], "lora_alpha": 64},
        {"target_modules": ["compressor.kv_proj", "compressor.gate_proj"]},
        {"target_modules": ["q_a_proj"], "modules_to_save": ["gate", "input_layernorm", "q_a_norm"]},
    ],
    ids=["o_a_proj", "compressors", "routers and norms"],
)
def test_each_part_alone(base, settings):
    assert_adapted(base, alone(base, [adapter(base, "all", **settings), None, None]))


@full
def test_on_the_makers_fp8_and_fp4(base):
    published = miniature("deepseek_v4", "fp8", **V4_WITHOUT_CHOICES)
    folder = adapter(base, "all", V4_MODULES, r=8, target_parameters=V4_PARAMETERS[2:])
    assert_adapted(base, alone(published, [folder, None]), published)


def test_modules_may_have_the_makers_names(base, tmp_path):
    makers = {"q_a_proj": "wq_a", "self_attn": "attn", "mlp": "ffn", "down_proj": "w2"}
    source = adapter(base, "all", V4_MODULES, r=8, target_parameters=V4_PARAMETERS)

    def two_modules(stored):
        return {name: x for name, x in stored.items() if re.search("q_a_proj|shared_experts.down", name)}

    def renamed(stored):
        return {
            ".".join(makers.get(w, w) for w in name.split(".")): x for name, x in two_modules(stored).items()
        }

    theirs, ours = (altered(source, tmp_path / change.__name__, change) for change in (renamed, two_modules))
    assert read_adapter(str(theirs)).version == read_adapter(str(ours)).version


@full
def test_what_cannot_be_chosen_by_token_is_refused_by_name(base, tmp_path):
    def other_table(stored):
        return {name: x.flip(0) if name.endswith("tid2eid") else x for name, x in stored.items()}

    saved = partial(adapter, base, "all", "q_a_proj")
    adapters = Engine(*load(base, lora=LIMITS)).runner.adapters
    for words, folder in {
        "a fully trained .*compressor.kv_norm": saved(modules_to_save=["compressor.kv_norm"]),
        "factors for .*attn_hc": saved(target_parameters=["attn_hc.fn"]),
        "tid2eid cannot be applied": altered(
            saved(modules_to_save=["gate"]), tmp_path / "table", other_table
        ),
    }.items():
        with pytest.raises(CheckpointError, match=words):
            adapters.add(str(folder))
