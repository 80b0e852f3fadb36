"""Checks of what a family's launch scripts turn on: parsers, offloading, and flags for images."""

import json
import time

from transformers import AutoTokenizer

from tests.support.engine import random_tokens
from tests.support.serving.core import offloading
from tests.support.serving.server import (
    SMALL,
    Server,
    assert_parity,
    check_parity,
    check_prefix_hits,
    output_sample,
)

MULTIMODAL = (
    *("--mm-processor-cache-gb", "0", "--mm-processor-cache-type", "shm", "--mm-encoder-tp-mode", "data"),
    *("--limit-mm-per-prompt", '{"image": 1}'),
)
OFFLOAD, DEV_MODE = offloading(1 << 26), {"VLLM_SERVER_DEV_MODE": "1"}
DP2 = ("-dp", "2", "--enable-expert-parallel", "--api-server-count", "1")
TP2 = ("-tp", "2", "--enable-expert-parallel")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


def parsers(tools, reasoning):
    return "--enable-auto-tool-choice", "--tool-call-parser", tools, "--reasoning-parser", reasoning


def check_tool_call(server, call):
    """A random model calls no tool by itself, so a bias makes it think and a grammar spells `call`."""
    tokenizer = AutoTokenizer.from_pretrained(server.model)
    markers = tokenizer.get_added_vocab()
    bias = {token: 10 if "tool" in marker else -100 for marker, token in markers.items()}
    message = server.chat(
        "Weather?",
        tools=[{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}],
        thinking_token_budget=5,
        logit_bias=bias | {tokenizer.convert_tokens_to_ids("z"): 30},
        structured_outputs={"choice": [call]},
        temperature=0,
        max_tokens=160,
    )
    assert set(message["reasoning"].strip()) == {"z"}, message
    ((name, arguments),) = [
        (each["function"]["name"], each["function"]["arguments"]) for each in message["tool_calls"]
    ]
    assert (name, json.loads(arguments)) == ("weather", {"city": "Oslo"})


def check_an_image_is_refused(server):
    text, image = (
        {"type": "text", "text": "What is this?"},
        {"type": "image_url", "image_url": {"url": PIXEL}},
    )
    refusal = server.client.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": [text, image]}]}
    )
    assert refusal.status_code == 400 and "not a multimodal model" in refusal.text, refusal.text
    assert server.chat([text], max_tokens=2)["role"] == "assistant"


def check_offload(server):
    """It needs OFFLOAD and DEV_MODE."""
    prompt, hits = random_tokens(300, 7), "external_prefix_cache_hits_total"
    server.complete(prompt, 8)
    assert any(server.post("/reset_prefix_cache")["success"] or time.sleep(0.1) for _ in range(100))
    before = server.metric(hits)
    answer = server.complete(prompt, 24, logprobs=0, temperature=1, seed=0)
    assert server.metric(hits) - before >= 128
    assert_parity(server.model, reloaded=[output_sample(prompt, answer)])


def check_two_ranks_that_offload(folder, *flags):
    with Server(folder, *SMALL, *flags, *TP2, *OFFLOAD, device="npu", env=DEV_MODE) as server:
        check_parity(server)
        check_prefix_hits(server)
        check_offload(server)
