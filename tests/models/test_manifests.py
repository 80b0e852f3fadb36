"""Each full-size model asks for exactly the tensors that its published checkpoint holds."""

import csv
import json
import re
from itertools import product

import pytest
import torch
from transformers import GlmMoeDsaConfig

from ascend_zoo.checkpoint import BuildContext, Format
from ascend_zoo.checkpoint.files.sources import FP8, FP8_SCALE
from ascend_zoo.checkpoint.formats.modelslim import ModelSlim
from ascend_zoo.models.glm5.model import GlmMoeDsaForCausalLM
from ascend_zoo.models.llama.eagle3 import Eagle3
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.loading import Loader
from tests.support.engine import POSITIONS, plan
from tests.support.paths import SHARED

pytestmark = pytest.mark.shared
CONFIGS = SHARED / "data/configs"


def numbers(ranges):
    spans = [list(map(int, span.split("-"))) for span in ranges.split(",")]
    return [str(number) for span in spans for number in range(span[0], span[-1] + 1)]


def manifest(name):
    """Shape and type by name. In the file, {0-2,4} stands for 0, 1, 2 and 4."""
    tensors = {}
    with (SHARED / f"data/manifests/{name}.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            parts = [
                numbers(part) if i % 2 else [part] for i, part in enumerate(re.split("[{}]", row["name"]))
            ]
            value = tuple(map(int, row["shape"].split(","))), row["dtype"]
            tensors |= dict.fromkeys(map("".join, product(*parts)), value)
    return tensors


def differences(loader, stored):
    """The names that only one side has, and those of the wrong shape or type."""
    wanted, block = dict(loader.listing.wanted), loader.context.format.fp8_block
    for name, (shape, _) in loader.listing.wanted.items():
        if block and name in stored and stored[name][1] == FP8:
            blocks = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
            wanted |= {name: (shape, [FP8]), name + FP8_SCALE: (blocks, ["F32"])}
    both = wanted.keys() & stored.keys()
    wrong = {
        name for name in both if stored[name][0] != wanted[name][0] or stored[name][1] not in wanted[name][1]
    }
    return sorted(wrong | (wanted.keys() ^ stored.keys()))


@pytest.mark.parametrize(
    "name", [pytest.param("DeepSeek-V3", marks=pytest.mark.full), "DeepSeek-V3.2", "Qwen3-Next-80B-A3B"]
)
def test_models_with_a_draft_layer(name):
    assert differences(plan(CONFIGS / name, mtp=True), manifest(name)) == []


@pytest.mark.parametrize(
    "name", ["DeepSeek-V2-Lite-Chat", "Llama-3.2-3B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-30B-A3B"]
)
def test_models_without_one(name):
    assert differences(plan(CONFIGS / name), manifest(name)) == []


def test_a_tied_head_that_is_stored_anyway_is_left_aside():
    loader = plan(CONFIGS / "Qwen3-0.6B")
    assert differences(loader, manifest("Qwen3-0.6B")) == ["lm_head.weight"]
    assert loader.listing.skips("lm_head.weight")


@pytest.mark.full
def test_glm5_in_w8a8():
    """transformers' defaults are GLM-5's sizes. The stored tensors stand in for a description."""
    stored, description = manifest("GLM-5.1-w8a8"), {"is_rot_used": True}
    for name, (_, kind) in stored.items():
        static = name.removesuffix("weight") + "deq_scale" in stored
        description[name] = "FLOAT" if kind != "I8" else "W8A8" if static else "W8A8_DYNAMIC"
    model = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(num_nextn_predict_layers=1))
    loader = Loader(
        [model, model.mtp()], BuildContext(ModelSlim(description), torch.bfloat16, POSITIONS, Mesh())
    )
    assert differences(loader, stored) == []


def test_qwens_fp8_config_lists_the_float_models_tensors():
    quantized, plain = plan(CONFIGS / "Qwen3-32B-FP8"), plan(CONFIGS / "Qwen3-32B")
    assert quantized.listing.wanted == plain.listing.wanted
    assert quantized.device_bytes < 0.7 * plain.device_bytes


@pytest.mark.parametrize(
    ("name", "aux_layers"), [("Qwen3-8B", (2, 18, 33)), ("Qwen3-235B-A22B", (2, 47, 91))]
)
def test_specforges_drafts_fit_their_targets(name, aux_layers):
    (model,) = plan(CONFIGS / name).layers
    draft = Eagle3(json.loads((CONFIGS / f"{name}-EAGLE3/config.json").read_text()), model)
    wanted = Loader([draft], BuildContext(Format(), torch.bfloat16, POSITIONS, Mesh())).listing.wanted
    assert (draft.aux_hidden_state_layers, wanted["lm_head.weight"].shape) == (aux_layers, (32000, 4096))
