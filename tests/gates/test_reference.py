import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.miniatures import miniature, reference
from tests.support.parity import Sample, measure
from tests.support.paths import FIXTURES
from tests.support.reference import Reference, chosen_positions

TOKENS = torch.randint(512, (100,), generator=torch.Generator().manual_seed(0)).tolist()
SMALL = {"hidden_size": 256, "q_lora_rank": 128}


@pytest.mark.shared
@pytest.mark.parametrize(
    "name",
    [
        "llama-w8a8",
        "llama-w8a8-dynamic",
        "deepseek_v2-w8a8",
        "deepseek_v3-w8a8",
        "deepseek_v32-w8a8",
        "deepseek_v32-w8a8-quarot",
        "qwen2-w8a8-fp16",
        "qwen3-w8a8-mix",
        "qwen3_moe-w8a8",
        "qwen3_next-w8a8",
        "llama-w8a16",
        "qwen3-w8a8c8",
        "qwen3_moe-w4a8",
        "deepseek_v32-w4a8",
    ],
)
def test_reproduces_what_is_expected_of_modelslim_checkpoints(name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    samples = [Sample(sequence["token_ids"], sequence["logprobs"]) for sequence in expected["sequences"]]
    parity = measure(Reference(FIXTURES / name), samples)
    assert parity.score < 0.3, parity  # not 0: float32's last bit can flip an int8 rounding
    assert parity.floor == pytest.approx(expected["noise_floor"], rel=0.25)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in ("llama", "qwen", "qwen2", "qwen3_moe", "qwen3_next", "glm5")),
        *((name, {}) for name in ("deepseek_v2", "deepseek_v2_lite")),
        *((name, SMALL) for name in ("deepseek_v3", "deepseek_v3_2")),
    ],
)
def test_agrees_with_transformers_own_loader(name, overrides):
    folder = miniature(name, **overrides)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    torch.testing.assert_close(reference(folder).logprobs(TOKENS), expected, atol=1e-3, rtol=0)


def test_the_bf16_run_rounds_as_much_as_transformers_own():
    folder = miniature("qwen3_moe")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        theirs = model(torch.tensor([TOKENS])).logits[0].float().log_softmax(-1)
    exact, ours = (reference(folder).logprobs(TOKENS, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert 0.85 < (ours - exact).abs().median() / (theirs - exact).abs().median() < 1.15


def test_fp8_is_multiplied_by_its_blocks_scale_up_to_a_partial_edge():
    folder = miniature("deepseek_v3_2", "fp8", **SMALL)
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    raw = load_file(next(folder.glob("*.safetensors")))
    weight, scale = reference(folder).model().get_buffer(name), raw[f"{name}_scale_inv"]
    assert scale.shape == (5, 2)
    assert len(scale.unique()) > 2
    for row, column in [(0, 0), (127, 128), (128, 127), (120, 5), (511, 255), (512, 0), (575, 255)]:
        assert weight[row, column] == raw[name][row, column].float() * scale[row // 128, column // 128]


@pytest.mark.parametrize(
    ("form", "name", "replacement"),
    [
        ("bf16", "model.norm.weight", None),
        ("bf16", "model.norm.weight", torch.ones(3)),
        ("bf16", "model.norm.bias", torch.ones(256)),
        ("bf16", "model.layers.2.input_layernorm.weight", torch.ones(256)),
        ("fp8", "model.layers.0.mlp.up_proj.weight_scale_inv", None),
        ("w8a8", "model.layers.1.self_attn.o_proj.quant_bias", None),
    ],
)
def test_a_missing_misshapen_or_surplus_tensor_is_named(tmp_path, form, name, replacement):
    folder = shutil.copytree(miniature("llama", form), tmp_path / "copy")
    (file,) = folder.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items() if key != name}
    save_file(tensors if replacement is None else tensors | {name: replacement}, file)
    with pytest.raises(ValueError, match=name.removesuffix("_scale_inv")):
        Reference(folder).model()


def test_a_scheme_that_it_cannot_read_is_named(tmp_path):
    folder = shutil.copytree(miniature("llama", "w8a8"), tmp_path / "model")
    description = folder / "quant_model_description.json"
    description.write_text(description.read_text().replace('"W8A8"', '"W4A4_DYNAMIC"'))
    with pytest.raises(ValueError, match="W4A4_DYNAMIC"):
        Reference(folder).model()


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        Reference(tmp_path / "absent").model()


def test_chosen_positions_are_causal_and_as_many_as_allowed():
    layers = chosen_positions(reference(miniature("deepseek_v3_2", **SMALL)), TOKENS)
    assert len(layers) == 2
    assert layers[0] != layers[1]
    for chosen in layers:
        assert [len(row) for row in chosen] == [min(64, t + 1) for t in range(len(TOKENS))]
        assert all(max(row) <= t for t, row in enumerate(chosen))


def test_a_layer_without_an_indexer_shares_the_latest_choice():
    first, second, third = chosen_positions(reference(miniature("glm5")), TOKENS)
    assert first != second == third
