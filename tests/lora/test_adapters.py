"""What is refused, and what stays in memory."""

import json
import shutil
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.formats import DESCRIPTION, ModelSlim, recipe_changes_inputs
from ascend_zoo.layers.lora import LowRank
from ascend_zoo.runtime.types import Adapter, Sampling
from tests.lora.work import HOT, LIMITS
from tests.support.adapters import KINDS, adapter, altered
from tests.support.engine import Engine, Unrecorded, load
from tests.support.miniatures import miniature

PROMPT = [5, 6, 7, 8]


@pytest.fixture
def engine():
    return Engine(*load(miniature("llama"), lora=LIMITS))


@pytest.fixture(scope="module")
def three():
    return [Adapter(number, str(adapter(miniature("llama"), kind))) for number, kind in enumerate(KINDS, 1)]


def answer(engine, adapter=None):
    job = engine.add(PROMPT, 6, HOT, adapter)
    engine.drain()
    return job.logprobs


def renamed(old, new):
    return {"tensors": lambda stored: {name.replace(old, new): x for name, x in stored.items()}}


def each(change):
    return {"tensors": lambda stored: {name: change(name, x).contiguous() for name, x in stored.items()}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "routed experts"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 4}, "rank 16, but adapter_config.json says 4"),
        ({"alpha_pattern": {"(": 1}}, "cannot be read"),
        ({"r": 32} | each(lambda name, x: torch.cat([x, x], int("_B" in name))), "--max-lora-rank from 16"),
        (
            each(lambda name, x: x[:, :128] if "q_proj.lora_A" in name else x),
            r"\[256, 128\], not \[256, 256\]",
        ),
        (each(lambda name, x: x / 0), "not finite"),
        (renamed("mlp.", "mlp.experts.0."), "takes no adapter on model.layers.0.mlp.experts.0.down_proj"),
        (renamed("layers.1.", "layers.2."), "takes no adapter on model.layers.2"),
        (renamed("q_proj.lora_B", "other.lora_B"), "lacks a matching"),
        (renamed("q_proj.lora_B.weight", "q_proj.lora_magnitude_vector"), "lora_magnitude_vector is no LoRA"),
        ({"tensors": lambda stored: {}}, "holds no LoRA factors"),
    ],
)
def test_refusals_name_the_cause(engine, tmp_path, change, message):
    folder = altered(adapter(miniature("llama"), "all"), tmp_path / "bad", **change)
    with pytest.raises(CheckpointError, match=message):
        engine.runner.adapters.add(Adapter(1, str(folder)))
    assert not engine.runner.adapters.listed()


def test_a_bad_adapter_that_arrives_with_its_request_stops_no_step(engine, three, tmp_path):
    folder = shutil.copytree(three[0].path, tmp_path / "cut")
    (file := folder / "adapter_model.safetensors").write_bytes(file.read_bytes()[:-9])
    cut, absent = (engine.add(PROMPT, 6, HOT, Adapter(9, str(path))) for path in (folder, tmp_path / "no"))
    good = engine.add(PROMPT, 6, HOT, three[0])
    engine.step()
    refused = dict(engine.runner.adapters.refused)
    assert refused.keys() == {cut.id, absent.id}
    assert "truncated" in refused[cut.id] and "no adapter_config.json" in refused[absent.id]
    engine.drain()
    assert good.logprobs == pytest.approx(answer(engine, three[0]), abs=0.05)


def test_kv_b_proj_is_refused():
    base = miniature("deepseek_v3")
    adapters = Engine(*load(base, lora=LIMITS)).runner.adapters
    with pytest.raises(CheckpointError, match=r"no adapter on model\.layers\.0\.self_attn\.kv_b_proj"):
        adapters.add(Adapter(1, str(adapter(base, "all", "kv_b_proj"))))


def test_a_smoothed_base_refuses_adapters(three, tmp_path):
    base = shutil.copytree(miniature("llama", "w8a8"), tmp_path / "base")
    description = json.loads((base / DESCRIPTION).read_text())
    (base / DESCRIPTION).write_text(json.dumps(description | {"optional": {"smoothed": True}}))
    with pytest.raises(CheckpointError, match="the base was smoothed"):
        Engine(*load(base, lora=LIMITS)).runner.adapters.add(three[0])


def test_the_signs_of_rotation_and_smoothing(tmp_path):
    assert ModelSlim({"optional": {"quarot": {}}}).changed_inputs == "rotated"
    assert ModelSlim({"model.layers.0.input_layernorm.bias": "FLOAT"}).changed_inputs == "smoothed"
    assert ModelSlim({"model.layers.0.self_attn.indexer.k_norm.bias": "FLOAT"}).changed_inputs is None
    for step, changes in (("GPTQModifier", False), ("SmoothQuantModifier", True)):
        (tmp_path / "recipe.yaml").write_text(f"# to smooth or not\nstage:\n  {step}: {{}}\n")
        assert recipe_changes_inputs(tmp_path) == changes


def test_host_memory_keeps_the_recent_and_the_pinned(engine, three):
    adapters = engine.runner.adapters
    for one in three:
        adapters.add(one)
    assert adapters.listed() == {2, 3} and adapters.pin(2) and not adapters.pin(1)
    adapters.add(three[0])
    assert adapters.listed() == {1, 2}
    assert adapters.remove(2) and not adapters.remove(2) and adapters.listed() == {1}


def test_removal_leaves_a_running_request_its_adapter(engine, three):
    expected, job = answer(engine, three[0]), engine.add(PROMPT, 6, HOT, three[0])
    engine.step()
    engine.runner.adapters.remove(1)
    for other in three[1:]:
        engine.runner.adapters.add(other)
    engine.drain()
    assert job.logprobs == expected


def test_a_reload_replaces_the_weights_unless_it_is_refused(engine, three, tmp_path):
    first, second = answer(engine, three[0]), answer(engine, three[1])
    with pytest.raises(CheckpointError):
        engine.runner.adapters.add(Adapter(1, str(tmp_path), reload=True))
    assert answer(engine, three[0]) == first != second
    engine.runner.adapters.add(Adapter(1, three[1].path, reload=True))
    assert answer(engine, three[0]) == second


def test_an_adapter_that_overflows_spoils_no_other_request(tmp_path):
    base = miniature("llama")
    huge = altered(adapter(base, "all"), tmp_path / "huge", **each(lambda name, x: x * 1e4 ** ("_A" in name)))
    engine = Engine(*load(base, lora=LIMITS, dtype=torch.float16))
    expected = answer(engine)
    spoilt = engine.add(PROMPT, 6, HOT, Adapter(1, str(huge)))
    assert answer(engine) == pytest.approx(expected, abs=0.05)
    assert spoilt.spoiled and not spoilt.output


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen[operator, *(x.shape for x in args if isinstance(x, torch.Tensor))] += 1
        return operator(*args, **kwargs or {})


def test_a_step_makes_the_same_calls_whichever_adapters_are_active(three):
    engine, counts = Engine(*load(miniature("llama"), lora=LIMITS), device=Unrecorded()), []
    for adapters in ([None, None], three[:1] * 2, three[1:]):
        for one in adapters:
            engine.add(PROMPT, 4, Sampling(), one)
        engine.step()
        with Calls() as calls:
            engine.step()
        engine.drain()
        counts.append(calls.seen)
    assert counts[0] == counts[1] == counts[2]


def test_without_lora_there_is_nothing_of_it():
    model, _ = load(miniature("llama"))
    assert not model.find(LowRank) and Engine(model).runner.adapters is None
