"""Each scheme through `vllm serve` on the virtual NPU, and what vLLM itself must accept or refuse."""

import pytest

from tests.support.miniatures import miniature
from tests.support.paths import FIXTURES
from tests.support.quantized import SCHEMES, Export, compress, rotate
from tests.support.serving.server import (
    SMALL,
    Server,
    check_parity,
    check_prefix_hits,
    decode_events,
    speculate,
)

# test_deepseek_v3_2.py serves ModelSlim's W8A8 and W8A8_DYNAMIC in bf16.
EXPORTS = ["qwen3-w8a8c8", "llama-w8a16", "qwen3_moe-w4a8", "qwen2-w8a8-fp16"]


@pytest.mark.full
def test_every_scheme_in_one_model_with_an_int8_cache_and_drafts(tmp_path):
    """Layer n has scheme n in its attention and its experts. The description lies in config.json."""
    export = Export(miniature("qwen3_moe", num_hidden_layers=len(SCHEMES))).quantize_cache()
    for number, kind in enumerate(SCHEMES):
        export.quantize(kind, rf"layers\.{number}\..*_proj$")
    export.config["quantization_config"] = export.description
    with Server(
        export.write(tmp_path / "model", None), *SMALL, *speculate("ngram", 2), device="npu"
    ) as server:
        check_parity(server)
        check_prefix_hits(server)
        assert decode_events(server)["replay"] > 0


@pytest.mark.full
@pytest.mark.shared
@pytest.mark.parametrize("name", EXPORTS)
def test_modelslim_exports(name):
    with Server(FIXTURES / name, *SMALL, "--quantization", "ascend", device="npu") as server:
        check_parity(server)
        events = decode_events(server, 20)
        assert (events["replay"], events["wait"]) == (20, 20)


@pytest.mark.full
def test_compressed_tensors(tmp_path):
    folder = compress(miniature("qwen2"), tmp_path / "model", strategy="tensor", symmetric=False)
    with Server(folder, *SMALL, device="npu") as server:
        check_parity(server)


@pytest.mark.full
def test_a_16_bit_eagle3_draft_on_a_rotated_model_with_an_int8_cache(tmp_path):
    turned = rotate(miniature("qwen", num_hidden_layers=6, tie_word_embeddings=False), tmp_path / "turned")
    folder = Export(turned).quantize_cache().write(tmp_path / "model")
    draft = speculate("eagle3", 2, model=miniature("qwen_eagle3"))
    with Server(folder, *SMALL, *draft, device="npu") as server:
        check_parity(server)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
            (),
            "ascend-zoo quantize",
        ),
        (None, ("--quantization", "ascend"), "is not quantized"),
    ],
    ids=["awq", "flag on a float model"],
)
def test_start_up_stops_with_the_remedy(tmp_path, settings, flags, message):
    export = Export(miniature("llama"))
    export.config |= {"quantization_config": settings} if settings else {}
    with Server(export.write(tmp_path / "model", None), *SMALL, *flags, spawn=True, wait=False) as server:
        assert server.status() != 0
        assert message in server.log[-1500:]
