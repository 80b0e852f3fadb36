"""Checkpoints that ModelSlim itself wrote."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from ascend_zoo import kernels
from ascend_zoo.quantization import ExpertsMethod, LinearMethod
from tests.support.drafts import mtp_logits
from tests.support.engine import load
from tests.support.families import check_drafts, check_fixture
from tests.support.miniatures import without_choices
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.shared

WITH_MTP = ["deepseek_v3-w8a8", "deepseek_v32-w8a8", "deepseek_v32-w8a8-quarot", "deepseek_v32-w4a8"]
NAMES = [
    *WITH_MTP,
    *("deepseek_v2-w8a8", "qwen3_next-w8a8", "qwen3_moe-w8a8", "qwen3_moe-w4a8"),
    *("qwen3-w8a8-mix", "qwen3-w8a8c8", "qwen2-w8a8-fp16", "llama-w8a8", "llama-w8a8-dynamic", "llama-w8a16"),
]


@pytest.mark.parametrize("name", NAMES)
def test_parity(name):
    check_fixture(FIXTURES / name, dtype=torch.float16 if name.endswith("fp16") else torch.bfloat16)


@pytest.mark.parametrize("name", ["deepseek_v32-w8a8", "deepseek_v32-w4a8"])  # tests/models has the others
def test_mtp_logits(name):
    folder = without_choices(FIXTURES / name)
    model, proposer = load(folder, mtp=True)
    check_drafts(model, proposer.draft, partial(mtp_logits, folder), lengths=[20])


def storages(value, seen):
    """The bytes of each storage that can be reached from a layer."""
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    if id(value) in seen:
        return {}
    seen[id(value)] = value
    if isinstance(value, torch.nn.Module | LinearMethod | ExpertsMethod) or hasattr(
        value, "__dataclass_fields__"
    ):
        value = vars(value)
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {place: size for child in children for place, size in storages(child, seen).items()}


@pytest.mark.parametrize("name", ["llama-w8a8", "llama-w8a16", "qwen3_moe-w8a8", "qwen3_moe-w4a8"])
def test_device_weights_are_as_large_as_the_checkpoints(name):
    """The rotary table is no weight. scale_bias is left out too: at these tiny sizes it is a tenth."""
    model, _ = load(FIXTURES / name)
    held = sum(storages(model, {id(model.model.rope): None}).values())
    tensors = {k: v for file in (FIXTURES / name).glob("*.safetensors") for k, v in load_file(file).items()}
    stored = sum(tensor.nbytes for key, tensor in tensors.items() if not key.endswith("scale_bias"))
    print(
        f"BYTES {name}: {held / stored:.3f}, {held / sum(tensor.nbytes for tensor in tensors.values()):.3f}"
    )
    assert held == pytest.approx(stored, rel=0.05)


def test_the_int4_correction_is_the_one_that_modelslim_stores():
    (file,) = (FIXTURES / "qwen3_moe-w4a8").glob("*.safetensors")
    tensors, layer = load_file(file), "model.layers.0.mlp.experts.0.down_proj"
    _, correction = kernels.int4_operands(tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"][:, 0])
    torch.testing.assert_close(correction, tensors[f"{layer}.scale_bias"].sum(1), rtol=1e-3, atol=1e-3)
