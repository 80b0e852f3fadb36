"""Whole miniatures in each scheme and layout, against transformers."""

import pytest
import torch

from ascend_zoo.gates.reference.linear import unpack_int4
from tests.support.engine import Engine, load, random_tokens
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.parity import Sample
from tests.support.quantized import SCHEMES, Export, compress
from tests.support.serving.server import assert_parity


def check(folder, truth=None, **settings):
    (job,) = Engine(*load(folder, **settings)).generate([random_tokens(110, 0)], 4)
    assert_parity(truth or folder, all=[Sample(job.tokens, job.sample.logprobs)])


@pytest.mark.parametrize("kind", SCHEMES)
def test_a_scheme_in_attention_and_experts_with_biases_from_smoothing(tmp_path, kind):
    export = Export(miniature("qwen3_moe")).add_biases(r"norm$|self_attn\.._proj$")
    check(export.quantize(kind).write(tmp_path / "model"))


def test_parts_of_a_fused_layer_in_different_schemes_in_fp16(tmp_path):
    export = Export(miniature("qwen2"))
    for kind, part in zip(SCHEMES, ("q", "k", "gate", "v", "up"), strict=True):
        export.quantize(kind, rf"\.{part}_proj")
    check(export.write(tmp_path / "model"), dtype=torch.float16)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v3_2"])
def test_biases_throughout_latent_attention(tmp_path, name):
    export = Export(miniature(name, **NARROW)).add_biases(r"layernorm$|self_attn\.\w+_proj\w*$|wq_b$|wk$")
    check(export.quantize("W8A8_DYNAMIC", r"self_attn\.(q_a|q_b|o)_proj").write(tmp_path / "model"))


@pytest.mark.parametrize("layout", ["suffixed", "in config.json", "stale fp8", "unpacked"])
def test_older_layouts(tmp_path, layout):
    export = Export(miniature("llama")).quantize("W4A8_DYNAMIC")
    truth, name = export.write(tmp_path / "today"), "quant_model_description.json"
    if layout == "suffixed":
        name = "quant_model_description_w4a8_dynamic.json"
    elif layout == "in config.json":
        export.config["quantization_config"], name = export.description, None
    elif layout == "stale fp8":
        export.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    else:
        del export.description["version"]
        for layer in export.layers("_proj$"):
            export.tensors[f"{layer}.weight"] = unpack_int4(export.tensors[f"{layer}.weight"])
            del export.tensors[f"{layer}.scale_bias"]
    check(export.write(tmp_path / "older", name), truth)


def test_an_mtp_layer_that_the_description_leaves_out_is_float(tmp_path):
    export = Export(miniature("deepseek_v3", **NARROW)).quantize("W8A8_DYNAMIC", r"layers\.[01]\.mlp.*_proj")
    export.description = {k: v for k, v in export.description.items() if not k.startswith("model.layers.2.")}
    _, proposer = load(export.write(tmp_path / "model"), mtp=True)
    assert proposer.draft.eh_proj.method.weight.equal(export.tensors["model.layers.2.eh_proj.weight"])


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "token", "dynamic": True},
        {"strategy": "tensor", "symmetric": False},
        {"strategy": "tensor", "weights": "tensor"},
    ],
    ids=["dynamic", "static with zero points", "static with one weight scale"],
)
def test_compressed_tensors(tmp_path, settings):
    check(compress(miniature("qwen2"), tmp_path / "model", **settings))
