"""DeepSeek V4 through `vllm serve`."""

import pytest

from tests.support.adapters import V4_MODULES, V4_PARAMETERS, adapter, assert_adapted
from tests.support.engine import random_tokens
from tests.support.families import V4_WITHOUT_CHOICES
from tests.support.miniatures import miniature
from tests.support.serving import features
from tests.support.serving.server import (
    SMALL,
    Server,
    check_parity,
    check_prefix_hits,
    decode_events,
    output_sample,
    speculate,
)

pytestmark = pytest.mark.full
CALL = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
PROMPTS = [random_tokens(length, length) for length in (1, 40, 127, 260)]


def test_the_makers_files_in_two_pipeline_stages_that_chat():
    """The stages need different numbers of cache groups. V4's instructions for tools are long."""
    folder, flags = miniature("deepseek_v4", "fp8"), features.parsers("deepseek_v4", "deepseek_v4")
    with Server(folder, *SMALL, *flags, "-pp", "2", "--max-model-len", "2048") as server:
        check_parity(server, prompts=PROMPTS)
        features.check_tool_call(server, CALL)
        assert server.log.count("become int8 while loading") == 1


def test_mtp_on_the_virtual_npu():
    with Server(miniature("deepseek_v4", "w8a8"), *SMALL, *speculate("mtp", 2), device="npu") as server:
        assert "failed its trial" not in server.log
        check_parity(server, prompts=PROMPTS)
        check_prefix_hits(server)
        events = decode_events(server, 20)
        assert events.keys() == {"replay", "wait", "copy"} and events["replay"] == events["wait"] >= 7
        assert not [event for event in server.trace() if event[0] == "aicpu"]


def test_an_adapter_on_the_virtual_npu():
    base = miniature("deepseek_v4", **V4_WITHOUT_CHOICES)
    folder = adapter(base, "all", V4_MODULES, r=8, target_parameters=V4_PARAMETERS)
    with Server(base, *SMALL, "--enable-lora", "--lora-modules", f"tuned={folder}", device="npu") as server:
        assert "failed its trial" not in server.log
        answer = server.complete(PROMPTS[2], 24, model="tuned", temperature=2, seed=0, logprobs=0)
        assert_adapted(base, {folder: [output_sample(PROMPTS[2], answer)]})
