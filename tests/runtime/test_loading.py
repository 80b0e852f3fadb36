"""A layer's tensors are registered, and another checkpoint loads into the same addresses."""

import pytest
import torch

from ascend_zoo.checkpoint import CheckpointError
from tests.support.engine import Engine, load, plan
from tests.support.families import NARROW, check_reload
from tests.support.miniatures import INT8_CACHES, miniature, rounding
from tests.support.quantized import SCHEMES, Export

MODELS = [
    ("llama", "bf16", {}),
    ("qwen", "w8a8", {}),
    ("qwen3_moe", "fp8", {}),
    ("deepseek_v2", "bf16", {}),
    ("deepseek_v3", "fp8", NARROW),
    ("deepseek_v3_2", "w8a8", NARROW),
    ("qwen3_next", "w8a8", {}),
]
WITH_MTP = ("deepseek_v3", "deepseek_v3_2", "qwen3_next")


@pytest.mark.parametrize(("name", "form", "sizes"), MODELS)
def test_a_second_checkpoint_keeps_every_address_and_graph(name, form, sizes):
    check_reload(*(miniature(name, form, seed=seed, **sizes) for seed in (0, 1)), mtp=name in WITH_MTP)


@pytest.mark.parametrize("kind", SCHEMES)
@pytest.mark.full
def test_in_each_scheme_with_an_int8_cache(tmp_path, kind):
    exports = (Export(miniature("qwen3_moe", seed=seed)).quantize(kind).quantize_cache() for seed in (0, 1))
    check_reload(*(export.write(tmp_path / str(number)) for number, export in enumerate(exports)))


@pytest.mark.full
def test_with_the_fused_prolog_and_sparse_attentions_int8_caches():
    folders = (rounding(miniature("deepseek_v3_2", "w8a8", seed=seed)) for seed in (0, 1))
    check_reload(*folders, int8_caches=INT8_CACHES)


@pytest.mark.parametrize(
    ("name", "form", "sizes"),
    [
        MODELS[1],
        pytest.param(*MODELS[5], marks=pytest.mark.full),
        pytest.param(*MODELS[6], marks=pytest.mark.full),
    ],
)
def test_graphs_that_an_npu_captured(on_npu, name, form, sizes):
    folders = (miniature(name, form, seed=seed, **sizes) for seed in (0, 1))
    assert on_npu("reload", *folders, mtp=name in WITH_MTP)


@pytest.mark.parametrize(
    "other",
    [
        {"form": "w8a8"},
        {"intermediate_size": 128},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"vocab_size": 640},
    ],
)
def test_a_checkpoint_of_another_shape_is_refused_before_any_weight_changes(other):
    (model, _), folder = load(miniature("llama")), miniature("llama", seed=1, **other)
    before, loader = {name: x.clone() for name, x in model.state_dict().items()}, plan(folder)
    with pytest.raises(CheckpointError, match="another size or format"):
        loader.read_into([model], loader.open(folder), torch.device("cpu"))
    assert all(x.equal(before[name]) for name, x in model.state_dict().items())


def tensors_in(value, seen):
    """Every tensor that can be reached from an object's attributes, registered or not."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part, seen)
    elif type(value).__module__.startswith(("ascend_zoo", "torch.nn")) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), seen)


@pytest.mark.parametrize(("name", "form", "sizes"), MODELS)
def test_state_dict_has_every_tensor_of_a_model_but_its_caches(name, form, sizes):
    model, _ = load(miniature(name, form, **sizes))
    cache = Engine(model).runner.caches.buffer.data_ptr()
    held, listed = (
        {x.untyped_storage().data_ptr() for x in tensors}
        for tensors in (tensors_in(model, set()), model.state_dict().values())
    )
    assert held == listed | {cache} and cache not in listed


def test_apply_model_shows_the_weights():
    from tests.support.serving.core import Core

    with Core(miniature("llama")) as core:
        (names,) = core.engine.collective_rpc("apply_model", args=(lambda model: list(model.state_dict()),))
    assert {"model.embed_tokens.weight", "model.layers.1.mlp.down_proj.method.weight"} <= set(names)
