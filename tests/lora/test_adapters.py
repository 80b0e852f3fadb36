"""What is refused, and what stays in memory."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.formats.detect import DESCRIPTION, ModelSlim
from ascend_zoo.layers.lora import LowRank
from ascend_zoo.runtime.types import Adapter, Sampling
from tests.lora.work import HOT, LIMITS, mix
from tests.support.adapters import KINDS, adapter, altered, assert_adapted, versioned
from tests.support.engine import Engine, Unrecorded, load
from tests.support.miniatures import miniature, reference

PROMPT = [5, 6, 7, 8]


@pytest.fixture
def engine():
    return Engine(*load(miniature("llama"), lora=LIMITS))


@pytest.fixture(scope="module")
def three():
    return [versioned(adapter(miniature("llama"), kind)) for kind in KINDS]


def answer(engine, adapter=None):
    job = engine.add(PROMPT, 6, HOT, adapter)
    engine.drain()
    return job.logprobs


def renamed(old, new):
    return {"tensors": lambda stored: {name.replace(old, new): x for name, x in stored.items()}}


def with_more(tensors):
    return {"tensors": lambda stored: stored | tensors}


def each(change):
    return {"tensors": lambda stored: {name: change(name, x).contiguous() for name, x in stored.items()}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_qalora": True}, "QA-LoRA"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "says DoRA, but .* has no magnitude vector"),
        ({"lora_bias": True}, "says lora_bias, but .* has no such bias"),
        ({"r": 4}, "rank 16, but adapter_config.json says 4"),
        ({"alpha_pattern": {"(": 1}}, "cannot be read"),
        ({"r": 32} | each(lambda name, x: torch.cat([x, x], int("_B" in name))), "--max-lora-rank from 16"),
        (
            each(lambda name, x: x[:, :128] if "q_proj.lora_A" in name else x),
            r"\[256, 128\], not \[256, 256\]",
        ),
        ({"r": "16"}, "r in adapter_config.json is '16'; write a number"),
        (each(lambda name, x: x / 0), "not finite"),
        (renamed("mlp.", "mlp.experts.0."), "cannot take factors for model.layers.0.mlp.experts.0.down_proj"),
        (renamed("layers.1.", "layers.2."), "cannot take factors for model.layers.2"),
        (renamed("q_proj.lora_B", "other.lora_B"), "lacks a matching"),
        (with_more({"model.layers.0.mlp.scale": torch.ones(1)}), "mlp.scale cannot be applied"),
        (with_more({"score.weight": torch.ones(2, 256)}), "cannot take a fully trained score"),
        (with_more({"lm_head.weight": torch.ones(514, 256)}), "514 tokens and the base has 512"),
        (with_more({"model.norm.weight": torch.ones(8)}), r"model.norm is \[8\], not \[256\]"),
        ({"tensors": lambda stored: {}}, "holds no LoRA factors"),
    ],
)
def test_refusals_name_the_cause(engine, tmp_path, change, message):
    folder = altered(adapter(miniature("llama"), "all"), tmp_path / "bad", **change)
    with pytest.raises(CheckpointError, match=message):
        engine.runner.adapters.add(str(folder))
    assert not engine.runner.adapters.loaded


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


@pytest.mark.parametrize("table", ["model.embed_tokens", "lm_head"])
def test_a_whole_embedding_or_head_that_is_the_bases_costs_nothing(tmp_path, table):
    """PEFT saves them so under save_embedding_layers=True."""
    base = miniature("llama", tie_word_embeddings=False)
    adapters = Engine(*load(base, lora=LIMITS)).runner.adapters
    own = reference(base).model().get_submodule(table).weight.data
    trained = own.index_add(0, torch.tensor([300]), own[:1] / 20)

    def add(name, weight):
        more = {f"base_model.model.{table}.weight": weight.clone()}
        return adapters.loaded[adapters.add(str(altered(adapter(base, "all"), tmp_path / name, more.__or__)))]

    assert not add("same", own).is_eager and add("trained", trained).device_bytes == 512 * 256 * 2
    adapters.room = 512 * 256 * 3
    with pytest.raises(CheckpointError, match="lower --gpu-memory-utilization"):
        add("another", 2 * trained)


def test_other_ways_of_saving_give_the_same_adapter(three, tmp_path):
    """safe_serialization=False, a raw state dict's names, and a config from a Windows editor."""
    folder = shutil.copytree(three[0].path, tmp_path / "pickled")
    stored = load_file(file := folder / "adapter_model.safetensors")
    torch.save(
        {name.replace(".weight", ".default.weight"): x for name, x in stored.items()},
        file.with_suffix(".bin"),
    )
    file.unlink()
    config = folder / "adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert versioned(folder).version == three[0].version


def test_a_misspelt_target_module_stops_start_up():
    with pytest.raises(ValueError, match="--lora-target-modules names qkv,"):
        Engine(*load(miniature("llama"), lora=LIMITS._replace(target_modules=("qkv", "o_proj"))))


def described(source, folder, **optional):
    description = json.loads((shutil.copytree(source, folder) / DESCRIPTION).read_text())
    (folder / DESCRIPTION).write_text(json.dumps(description | {"optional": optional}))
    return folder


@pytest.mark.parametrize(
    ("optional", "message"), [({"smoothed": True}, "the base was smoothed"), ({}, '"unsmoothed_base": true')]
)
def test_a_base_that_is_or_may_be_smoothed_refuses_adapters(three, tmp_path, optional, message):
    base = described(miniature("llama", "w8a8"), tmp_path / "base", **optional)
    with pytest.raises(CheckpointError, match=message):
        Engine(*load(base, lora=LIMITS)).runner.adapters.add(three[0].path)


def test_smoothing_scales_fold_into_the_adapter(tmp_path):
    """The base is smoothed by powers of two and left in float, so PEFT on the source is the reference."""
    source, generator, scales = miniature("llama"), torch.Generator().manual_seed(0), {}
    (file,) = shutil.copytree(source, tmp_path / "base").glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for layer in ("model.layers.0", "model.layers.1"):
        for maker, readers in (("input_layernorm", "q k v"), ("mlp.up_proj", "down")):
            made = tensors[f"{layer}.{maker}.weight"]
            scale = 2.0 ** torch.randint(-2, 3, (len(made),), generator=generator)
            made /= scale.view(-1, *[1] * (made.ndim - 1))
            scales[f"{layer}.{maker}.outputs"] = 1 / scale
            for name in (
                f"{layer}.{'mlp' if r == 'down' else 'self_attn'}.{r}_proj" for r in readers.split()
            ):
                tensors[f"{name}.weight"] *= scale
                scales[f"{name}.inputs"] = scale.clone()
    save_file(tensors, file)
    save_file(scales, tmp_path / "scales")
    description = {"optional": {"smoothed": True, "smooth_scales": "../scales"}}
    (file.parent / DESCRIPTION).write_text(json.dumps(description))
    assert_adapted(source, mix(Engine(*load(file.parent, lora=LIMITS)), [adapter(source, "all"), None]))


@pytest.mark.parametrize(
    ("description", "step", "declared", "changed"),
    [
        ({"optional": {"quarot": {}}}, None, True, "rotated"),
        ({"model.layers.0.input_layernorm.bias": "FLOAT"}, None, True, "smoothed"),
        ({"model.layers.0.self_attn.indexer.k_norm.bias": "FLOAT"}, None, False, "unknown"),
        ({}, None, True, None),
        ({}, "GPTQModifier", False, None),
        ({}, "SmoothQuantModifier", True, "smoothed or rotated"),
    ],
)
def test_the_signs_of_rotation_and_smoothing(tmp_path, description, step, declared, changed):
    if step:
        (tmp_path / "recipe.yaml").write_text(f"# to smooth or not\nstage:\n  {step}: {{}}\n")
    if (format := ModelSlim(description)).changed_inputs == "unknown":
        format.read_recipes(tmp_path, declared_unsmoothed=declared)
    assert format.changed_inputs == changed


def test_host_memory_keeps_the_recent_and_the_pinned(engine, three):
    adapters = engine.runner.adapters
    first, second, third = (adapters.add(one.path) for one in three)
    assert set(adapters.loaded) == {second, third} and adapters.pin(second) and not adapters.pin(first)
    adapters.add(three[0].path)
    assert set(adapters.loaded) == {first, second}


def test_removal_leaves_a_running_request_its_adapter(engine, three):
    expected, job = answer(engine, three[0]), engine.add(PROMPT, 6, HOT, three[0])
    engine.step()
    engine.runner.adapters.remove(three[0].version)
    for other in three[1:]:
        engine.runner.adapters.add(other.path)
    engine.drain()
    assert job.logprobs == expected


def test_an_adapter_that_overflows_spoils_no_other_request(tmp_path):
    base = miniature("llama")
    huge = altered(adapter(base, "all"), tmp_path / "huge", **each(lambda name, x: x * 1e4 ** ("_A" in name)))
    engine = Engine(*load(base, lora=LIMITS, dtype=torch.float16))
    expected = answer(engine)
    spoilt = engine.add(PROMPT, 6, HOT, versioned(huge))
    assert answer(engine) == pytest.approx(expected, abs=0.05)
    assert spoilt.has_nan and not spoilt.output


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
