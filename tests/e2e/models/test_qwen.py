"""Qwen2, Qwen3 and Qwen3-MoE through `vllm serve`, and Qwen3 with an EAGLE3 draft."""

import json

import pytest

from tests.support.miniatures import miniature
from tests.support.serving.server import SMALL, Server, check_parity, check_prefix_hits, on, speculate

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.fixture(
    scope="module",
    params=[
        on("npu", "qwen", "bf16", "eagle3", full=True),
        on("cpu", "qwen3_moe", "bf16", "yarn", full=True),
        on("cpu", "qwen", "fp8", "eagle3", full=True),
        on("npu", "qwen3_moe", "w8a8", "plain", full=True),
        on("cpu", "qwen2", "bf16", "plain", full=True),
        on("npu", "qwen2", "w8a8", "plain", full=True),
    ],
)
def server(request):
    device, name, form, feature = request.param
    folder = expected = miniature(name, form, num_hidden_layers=6 if feature == "eagle3" else 2)
    flags = ()
    if feature == "eagle3":
        flags = speculate("eagle3", 3, model=miniature("qwen_eagle3"))
    elif feature == "yarn":
        flags = "--hf-overrides", json.dumps({"rope_scaling": YARN})
        expected = miniature(name, form, rope_scaling=YARN)
    with Server(folder, *SMALL, *flags, device=device) as running:
        running.expected, running.drafts = expected, 3 * (feature == "eagle3")
        yield running


def test_parity(server):
    check_parity(server, folder=server.expected)
    if server.drafts:
        assert server.metric("spec_decode_num_draft_tokens_total") > 0


def test_parity_on_prefix_hits(server):
    check_prefix_hits(server, folder=server.expected)
