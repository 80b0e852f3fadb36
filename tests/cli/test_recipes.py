"""Every recipe, through the real msmodelslim, on its family's miniature."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_zoo.cli.miniature.recipe import catalogue as miniatures
from ascend_zoo.cli.miniature.recipe import read_recipe
from ascend_zoo.cli.quantize import modelslim, quantize
from ascend_zoo.cli.quantize.recipe import catalogue
from tests.support.engine import Engine, load, random_tokens
from tests.support.families import NARROW
from tests.support.miniatures import miniature, reference
from tests.support.paths import ROOT

CONFIGS = {name: read_recipe(name, "bf16", {})[0] for name in miniatures()}
CASES = [
    (name, "bf16", scheme)
    for name, config in CONFIGS.items()
    for scheme in catalogue(0).get(config["architectures"][0], ())
    if "eagle" not in name
] + [("deepseek_v3", "fp8", "w8a8"), ("deepseek_v3_2", "fp8", "w8a8")]


def as_published(source, folder, layers):
    """DeepSeek's adapters read the draft as layer 61 of one named file."""
    shutil.copytree(source, folder)
    tensors, draft = load_file(folder / "model-00001-of-00001.safetensors"), f"model.layers.{layers}."
    moved = {name.replace(draft, "model.layers.61."): x for name, x in tensors.items() if draft in name}
    save_file(moved, folder / "model-00163-of-000163.safetensors")
    return folder


@pytest.mark.full
@pytest.mark.parametrize(("name", "form", "scheme"), CASES)
def test_the_result_loads_and_predicts_as_its_source_does(name, form, scheme, tmp_path, monkeypatch):
    config, text = CONFIGS[name], tmp_path / "text.txt"
    source = original = miniature(name, form, **NARROW if config.get("q_lora_rank") else {})
    recipe = catalogue(0)[config["architectures"][0]][scheme]
    if recipe.needs:
        source = as_published(source, tmp_path / "source", config["num_hidden_layers"])
    if name == "deepseek_v3_2":
        monkeypatch.setattr(modelslim, "DRIVER", Path(__file__).with_name("small_v32.py"))
    text.write_text((ROOT / "LICENSE").read_text()[1000:1400])
    default_text = not recipe.calibrated or name == "llama"
    print(quantize(str(source), tmp_path / "out", scheme, None if default_text else text))

    model, _ = load(tmp_path / "out", mtp=bool(recipe.needs or recipe.keep))
    tokens = random_tokens(60, 0)
    (job,) = Engine(model).generate([tokens], 1)
    wanted = reference(original).logprobs(tokens)[range(59), tokens[1:]]
    error = (torch.tensor(job.sample.logprobs[:-1]) - wanted).abs().median() / wanted.std()
    print(f"ERROR {name} {form} {scheme} {error:.3f}")
    assert error < (0.3 if scheme == "w4a8" else 0.15)  # an unrelated model scores about 1
