"""NaN and infinity: refused in a checkpoint, and never turned into a token."""

import shutil
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.layers import RowLinear
from ascend_zoo.runtime.types import Sampling
from tests.support.engine import Engine, Unrecorded, load, plan
from tests.support.families import NARROW
from tests.support.miniatures import miniature


def spoilt(source, folder, name, value):
    (file,) = shutil.copytree(source, folder, dirs_exist_ok=True).glob("*.safetensors")
    tensors = load_file(source / file.name)
    tensors[name] = tensors[name].clone()
    tensors[name].view(-1)[-1] = value
    save_file(tensors, file)
    return folder


@pytest.mark.parametrize(("name", "overrides"), [("qwen3_next", {}), ("deepseek_v3_2", NARROW)])
def test_each_kind_of_tensor_is_refused_by_name(tmp_path, name, overrides):
    source = miniature(name, "w8a8", **overrides)
    tensors = load_file(next(source.glob("*.safetensors")))
    read = [name for name in plan(source).listing.wanted if tensors[name].is_floating_point()]
    kinds = {name.rpartition(".")[2]: name for name in read}.values()
    assert len(kinds) >= 5
    for tensor, value in zip(kinds, cycle([torch.nan, torch.inf, -torch.inf])):
        with pytest.raises(CheckpointError, match=f"{tensor} must be finite"):
            load(spoilt(source, tmp_path, tensor, value))


def test_a_weight_beyond_float16_is_refused_there(tmp_path):
    with pytest.raises(CheckpointError, match=r"norm\.weight has values beyond.*bfloat16"):
        load(spoilt(miniature("llama"), tmp_path, "model.norm.weight", 1e5), dtype=torch.float16)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(allowed_tokens=[7, 8, 9])], ids=["greedy", "masked"]
)
@pytest.mark.parametrize("sound_steps", [0, 2], ids=["prefill", "graph"])
def test_one_bad_logit_anywhere_ends_the_request(value, sampling, sound_steps):
    model, _ = load(miniature("qwen"), dtype=torch.float16)
    engine, compute = Engine(model, device=Unrecorded()), model.compute_logits
    job = engine.add([5, 6], 8, sampling)
    for _ in range(sound_steps):
        engine.step()
    model.compute_logits = lambda *given: compute(*given).index_fill(1, torch.tensor([300]), value)
    engine.drain()
    assert job.has_nan and len(job.output) == sound_steps


@pytest.mark.parametrize("row", [1, -1], ids=["earlier token", "last token"])
def test_static_int8_does_not_hide_an_overflow(row):
    model, _ = load(miniature("llama", "w8a8"), dtype=torch.float16)

    def overflow(_, inputs):
        if len(inputs[0]) == 4:  # the prompt, and no later step
            inputs[0][row, 3] = torch.nan

    model.find(RowLinear)["model.layers.0.self_attn.o_proj"].register_forward_pre_hook(overflow)
    (job,) = Engine(model).generate([[5, 6, 7, 8]], 1, Sampling())
    assert job.has_nan and not job.output
