"""Kimi K2.5 through `vllm serve`, with the flags of its launch scripts."""

import pytest

from ascend_zoo.cli.quantize import quantize
from tests.support.miniatures import miniature
from tests.support.serving import features
from tests.support.serving.server import SMALL, Server, check_parity, speculate

CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    '{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>'
)


@pytest.mark.full
def test_replicas_that_chat(tmp_path):
    quantize(str(miniature("kimi_k2_5", "int4")), folder := tmp_path / "model", "w4a8")
    flags = ("--quantization", "ascend", *features.parsers("kimi_k2", "kimi_k2"))
    with Server(folder, *SMALL, *flags, *features.DP2, *features.MULTIMODAL) as server:
        check_parity(server)
        features.check_tool_call(server, CALL)
        features.check_an_image_is_refused(server)


@pytest.mark.full
def test_two_ranks_that_offload_on_the_virtual_npu():
    draft = miniature("llama_eagle3", eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    folder, flags = miniature("kimi_k2_5", "int4"), speculate("eagle3", 3, model=draft)
    features.check_two_ranks_that_offload(folder, *flags)
