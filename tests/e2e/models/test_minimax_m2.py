"""MiniMax M2 through `vllm serve`, with the flags of its launch scripts."""

import pytest

from tests.support.miniatures import miniature
from tests.support.serving import features
from tests.support.serving.server import SMALL, Server, check_parity, speculate

CALL = (
    '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
    "</invoke>\n</minimax:tool_call>"
)


@pytest.mark.full
def test_replicas_that_chat():
    folder, flags = miniature("minimax_m2", "fp8"), features.parsers("minimax_m2", "minimax_m2")
    with Server(folder, *SMALL, *flags, *features.DP2) as server:
        check_parity(server)
        features.check_tool_call(server, CALL)


@pytest.mark.full
def test_two_ranks_that_offload_on_the_virtual_npu():
    draft = miniature("llama_eagle3", eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    folder, flags = miniature("minimax_m2", "w8a8"), speculate("eagle3", 3, model=draft)
    features.check_two_ranks_that_offload(folder, *flags)
