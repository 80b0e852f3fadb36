"""The recipes that need no msmodelslim."""

import json

import pytest
import torch

from ascend_zoo.cli.quantize import quantize
from ascend_zoo.cli.quantize.rounding import round_to_int4
from ascend_zoo.gates.reference.linear import unpack_int4
from tests.support.engine import Engine, load, random_tokens
from tests.support.miniatures import miniature, reference
from tests.support.quantized import Export
from tests.support.serving.server import assert_parity

QWEN, KIMI = "model.language_model.layers.0.mlp.experts.1.", "language_model.model.layers.1.mlp.experts.1."


@pytest.mark.parametrize(
    ("name", "form", "scheme", "layer", "kind"),
    [
        ("qwen3_5_moe", "bf16", "w8a8", f"{QWEN}up_proj", "W8A8_DYNAMIC"),
        ("kimi_k2_5", "int4", "w4a8", f"{KIMI}down_proj", "W4A8_DYNAMIC"),
        ("minimax_m2", "fp8", "w8a8", "model.layers.0.block_sparse_moe.experts.1.w3", "W8A8_DYNAMIC"),
    ],
)
def test_the_result_keeps_the_published_names_and_predicts_as_its_source(
    tmp_path, name, form, scheme, layer, kind
):
    source, out, tokens = miniature(name, form), tmp_path / "out", random_tokens(100, 0)
    summary = quantize(str(source), out, scheme)
    sizes = (sum(file.stat().st_size for file in each.glob("*.safetensors")) / 1e9 for each in (out, source))
    assert "take {:.3g} GB, and the original's {:.3g}.".format(*sizes) in summary
    result = Export(out)
    assert result.description[f"{layer}.weight"] == kind and "quantization_config" not in json.dumps(
        result.config
    )
    assert {each for each in Export(source).tensors if "vis" in each} <= result.tensors.keys()
    if kind == "W4A8_DYNAMIC":
        matrix = unpack_int4(result.tensors[f"{layer}.weight"]) * result.tensors[f"{layer}.weight_scale"]
        runs = torch.stack([run.sum(1) for run in matrix.chunk(16, 1)], 1)
        torch.testing.assert_close(result.tensors[f"{layer}.scale_bias"], 8 * runs)
    (job,) = Engine(*load(out)).generate([tokens], 1)
    assert_parity(out, all=[job.sample])
    exact, rounded = (reference(each).logprobs(tokens) for each in (source, out))
    assert (exact - rounded).abs().median() < 0.25  # unrelated models lie 2 apart


def test_int4_is_near_the_best_uniform_quantizer_of_normal_values():
    """With 16 levels that has a squared error of 0.0115 (Max, 1960). Without clipping it is twice that."""
    matrix = torch.randn(16, 4096, generator=torch.Generator().manual_seed(0))
    values, scale = round_to_int4(matrix)
    assert (values * scale[:, None] - matrix).square().mean() < 0.0125


def test_int4_is_no_source_for_msmodelslim(tmp_path):
    with pytest.raises(ValueError, match="already quantized"):
        quantize(str(miniature("deepseek_v2_lite", "int4", miniature={"int4": "experts"})), tmp_path / "out")
