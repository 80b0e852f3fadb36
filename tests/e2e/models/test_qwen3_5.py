"""Qwen3.5 through `vllm serve`, with the flags of its launch scripts."""

import json

import pytest

from tests.support.gated import run_command
from tests.support.miniatures import miniature
from tests.support.serving import features
from tests.support.serving.server import SMALL, Server, check_parity, speculate

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.full
def test_replicas_that_chat():
    folder, flags = miniature("qwen3_5_moe"), features.parsers("qwen3_coder", "qwen3")
    with Server(folder, *SMALL, *flags, *features.DP2, *features.MULTIMODAL) as server:
        check_parity(server)
        features.check_tool_call(server, CALL)
        features.check_an_image_is_refused(server)


@pytest.mark.full
def test_two_ranks_that_offload_on_the_virtual_npu():
    folder, flags = (
        miniature("qwen3_5_moe", "w8a8"),
        ("--quantization", "ascend", *speculate("qwen3_5_mtp", 3)),
    )
    features.check_two_ranks_that_offload(folder, *flags)


@pytest.mark.full
def test_the_gate_passes_a_dense_model_with_drafts_and_yarn():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    flags = (
        "--hf-overrides",
        json.dumps({"text_config": {"rope_parameters": yarn}}),
        *speculate("qwen3_5_mtp", 2),
    )
    assert run_command(miniature("qwen3_5"), "--parity-only", *SMALL, *flags) == 0
