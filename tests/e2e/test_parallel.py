"""Real ranks, collectives and graphs behind `vllm serve`: tensor, expert, sequence and pipeline layouts."""

import pytest

from tests.support.engine import random_tokens
from tests.support.miniatures import miniature
from tests.support.paths import FIXTURES
from tests.support.serving.server import (
    SMALL,
    Server,
    assert_parity,
    check_death,
    check_parity,
    check_prefix_hits,
    on,
    output_sample,
    speculate,
    together,
)

TP2, EP, PP2 = ("-tp", "2"), ("--enable-expert-parallel",), ("-pp", "2")
NARROW = {"hidden_size": 256, "q_lora_rank": 128}


def eagle3():
    draft = miniature("llama_eagle3", eagle_aux_hidden_state_layer_ids=[0, 2, 4])
    return speculate("eagle3", 2, model=draft)


LAUNCHES = {
    "v32": lambda: (FIXTURES / "deepseek_v32-w8a8", *TP2, *EP, *speculate("mtp", 3)),
    "flashcomm": lambda: (miniature("qwen"), *TP2),
    "next": lambda: (miniature("qwen3_next"), *TP2, *EP, "--enable-eplb"),
    "stages": lambda: (miniature("deepseek_v3", num_hidden_layers=3, **NARROW), *PP2, *speculate("mtp", 2)),
    "stages_next": lambda: (miniature("qwen3_next"), *PP2, *speculate("mtp", 2)),
    "stages_sync": lambda: (miniature("qwen3_moe"), *PP2, *TP2, "--no-async-scheduling"),
    "stages_eagle3": lambda: (miniature("llama", num_hidden_layers=5), "-pp", "3", *eagle3()),
}


@pytest.mark.parametrize(
    "launch",
    [
        on("npu", "v32", shared=True, full=True),
        on("cpu", "stages", full=True),
        on("cpu", "v32", full=True, shared=True),
        on("npu", "flashcomm", full=True),
        on("cpu", "next", full=True),
        on("npu", "stages_eagle3", full=True),
        on("cpu", "stages_sync", full=True),
        on("cpu", "stages_next", full=True),
    ],
)
def test_parity_and_then_an_end_when_a_rank_dies(launch):
    device, name = launch
    env = {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"} if name == "flashcomm" else {}
    with Server(*LAUNCHES[name](), *SMALL, device=device, env=env) as server:
        check_parity(server)
        if "next" not in name:  # its blocks are longer than these prompts
            check_prefix_hits(server)
        assert ("vllm:eplb_experts_moved" in server.client.get("/metrics").text) == (name == "next")
        if device == "npu":
            events = {" ".join(event[:2]) for event in server.trace()}
            assert any(event.startswith("replay") for event in events)
            assert (
                any("scatter" in e.lower() and "reduce" in e.lower() for e in events) or name != "flashcomm"
            )
        check_death(server)


@pytest.mark.full
def test_the_bare_command_spreads_a_model_that_no_one_device_holds():
    """Its experts take 576 MiB as int8, and each device has 350."""
    sizes = {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 0,
        "n_routed_experts": 256,
        "moe_intermediate_size": 768,
    }
    folder = miniature("deepseek_v3_2", "fp8", **NARROW, **sizes, miniature={"mtp": None})
    with Server(folder, device="npu", npu=("--devices", "4", "--memory", "0.34")) as server:
        assert "starting with --tensor-parallel-size 4 --enable-expert-parallel" in server.log
        check_parity(server, prompts=[random_tokens(120, 0), random_tokens(20, 1)])


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_hybrid_models_stages_keep_accepted_drafts_and_states_for_prefix_hits(device):
    """The first stage has no attention layer. With two tokens to choose from, many drafts are accepted."""
    folder, few = (
        miniature("qwen3_next"),
        {"allowed_token_ids": [7, 9], "temperature": 1, "seed": 0, "logprobs": 0},
    )
    flags = *PP2, *speculate("ngram", 3, prompt_lookup_max=2, prompt_lookup_min=1), "--enable-prefix-caching"
    with Server(folder, *SMALL, *flags, device=device) as server:
        prompts = [random_tokens(length, length) for length in (240, 247, 250)]
        first = together(lambda prompt: server.complete(prompt, 30, **few), prompts)
        longer = [prompt + answer["token_ids"] for prompt, answer in zip(prompts, first, strict=True)]
        second = together(lambda prompt: server.complete(prompt, 12, **few), longer)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 20
        assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in second] == [256] * 3
        groups = {"decodes": map(output_sample, prompts, first), "hits": map(output_sample, longer, second)}
        assert_parity(folder, **groups)
