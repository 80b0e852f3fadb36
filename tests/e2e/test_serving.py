"""The OpenAI routes, on V3.2 with MTP drafts and too few blocks, and on Llama with n-gram drafts."""

import gzip
import json
import re
import time

import pytest
from transformers import AutoTokenizer

from tests.reliability.soak import Soak
from tests.support.engine import random_tokens
from tests.support.miniatures import miniature, reference
from tests.support.proposers import FEW, favouring_few
from tests.support.serving.server import (
    SMALL,
    Server,
    assert_parity,
    check_parity,
    check_prefix_hits,
    on,
    output_sample,
    speculate,
    together,
)

THINKING = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
PROMPT = [30, 40, 50]
TIGHT = (*SMALL, "--num-gpu-blocks-override", "8", "--enable-auto-tool-choice")
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
        },
    },
}


@pytest.fixture(
    scope="module",
    params=[
        on("cpu", "mtp", "async"),
        on("npu", "ngram", "sync", full=True),
        on("npu", "mtp", "sync", full=True),
        on("cpu", "ngram", "async", full=True),
    ],
)
def server(request, tmp_path_factory):
    device, method, scheduling = request.param
    flags = [*TIGHT, "--async-scheduling" if scheduling == "async" else "--no-async-scheduling"]
    traces = tmp_path_factory.mktemp("traces")
    profiling = {"profiler": "torch", "torch_profiler_dir": str(traces), "torch_profiler_with_stack": False}
    flags += ["--profiler-config", json.dumps(profiling)]
    if method == "mtp":
        source = miniature("deepseek_v3_2", hidden_size=256, q_lora_rank=128)
        folder = favouring_few(source, tmp_path_factory.mktemp("served") / source.name)
        flags += [*speculate("deepseek_mtp", 3), "--tool-call-parser", "deepseek_v31"]
        flags += ["--reasoning-parser", "deepseek_v3", "--reasoning-config", json.dumps(THINKING)]
    else:
        folder = miniature("llama")
        flags += [
            *speculate("ngram", 3, prompt_lookup_min=1, prompt_lookup_max=3),
            "--tool-call-parser",
            "hermes",
        ]
        flags += ["--reasoning-parser", "qwen3"]
    with Server(folder, *flags, device=device) as running:
        running.method, running.tokenizer = method, AutoTokenizer.from_pretrained(folder)
        running.traces = traces
        yield running


def test_parity(server):
    check_parity(server)
    check_prefix_hits(server)


def test_parity_under_preemption(server):
    before, prompts = server.metric("num_preemptions_total"), [random_tokens(110, seed) for seed in range(6)]
    answers = together(lambda prompt: server.complete(prompt, 40, logprobs=0, temperature=1, seed=1), prompts)
    assert server.metric("num_preemptions_total") > before
    assert_parity(server.model, resumed=list(map(output_sample, prompts, answers)))


def test_accepted_drafts_keep_parity_and_fill_the_metrics(server):
    before = server.metric("spec_decode_num_accepted_tokens_total")
    answers = together(
        lambda seed: server.complete(PROMPT, 60, logprobs=0, temperature=2, seed=seed, allowed_token_ids=FEW),
        range(3),
    )
    assert (
        before
        < server.metric("spec_decode_num_accepted_tokens_total")
        < server.metric("spec_decode_num_draft_tokens_total")
    )
    assert_parity(server.model, drafted=[output_sample(PROMPT, answer) for answer in answers])


def test_a_request_runs_up_to_the_length_limit(server):
    prompt = random_tokens(470, 3)
    answer = server.complete(prompt, 42, logprobs=0)
    assert len(answer["token_ids"]) == 42
    assert_parity(server.model, last=[output_sample(prompt, answer)])


def test_streaming_gives_the_same_tokens(server):
    body = {
        "prompt": PROMPT,
        "max_tokens": 12,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    streamed = [token for chunk in server.stream("/v1/completions", **body) for token in chunk["token_ids"]]
    assert streamed == server.complete(PROMPT, 12)["token_ids"]


def test_a_dropped_stream_is_aborted_and_frees_its_blocks(server):
    before = server.metric("generation_tokens_total")
    stream = server.stream("/v1/completions", prompt=PROMPT, max_tokens=500, ignore_eos=True)
    next(stream)
    stream.close()
    server.complete(PROMPT, 4)
    deadline = time.monotonic() + 60
    while server.metric("kv_cache_usage_perc") and time.monotonic() < deadline:
        server.complete(PROMPT, 1)
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.metric("generation_tokens_total") - before < 400


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_each_truncation_at_its_tightest_picks_a_likeliest_token(server, setting):
    answer = server.complete(PROMPT, 10, temperature=1, logprobs=1, **setting)["logprobs"]
    assert answer["token_logprobs"] == [max(top.values()) for top in answer["top_logprobs"]]


def test_seeds_repeat_and_choices_differ(server):
    def choices():
        body = {
            "prompt": PROMPT,
            "max_tokens": 3,
            "n": 3,
            "seed": 5,
            "temperature": 2,
            "return_token_ids": True,
        }
        return [tuple(choice["token_ids"]) for choice in server.post("/v1/completions", **body)["choices"]]

    first = choices()
    assert first == choices() and len(set(first)) == 3


def test_bias_bans_and_penalties_reach_the_sampler(server):
    a, b = server.tokenizer.convert_tokens_to_ids(["a", "b"])

    def tokens(**body):
        return server.complete(PROMPT, 6, **body)["token_ids"]

    assert tokens(logit_bias={a: 100}) == [a] * 6
    assert tokens(logit_bias={a: 100, b: 50}, bad_words=["a"]) == [b] * 6
    assert tokens(logit_bias={a: 100, b: 70}, repetition_penalty=2)[:3] == [a, b, a]
    assert set(tokens(allowed_token_ids=[a, b], temperature=2, seed=0)) == {a, b}
    assert tokens(logit_bias={1: 100, a: 50}, min_tokens=3, ignore_eos=False) == [a, a, a, 1]
    plain = server.complete(PROMPT, 30)["token_ids"]
    for penalty in ("frequency_penalty", "presence_penalty"):
        assert len(set(server.complete(PROMPT, 30, **{penalty: -2})["token_ids"])) < len(set(plain))


def test_named_logprobs(server):
    body = {"logprobs": 2, "logprob_token_ids": [77, 88], "return_tokens_as_token_ids": True}
    top = server.complete(PROMPT, 1, **body)["logprobs"]["top_logprobs"][0]
    expected = reference(server.model).logprobs(PROMPT)[-1, [77, 88]].tolist()
    assert [top["token_id:77"], top["token_id:88"]] == pytest.approx(expected, abs=0.15)


def test_structured_outputs_beside_a_free_request(server):
    pattern = r"(ab){3}[0-9]{6}(xy){4}"
    off = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 60}
    bodies = [{"structured_outputs": {"regex": pattern}, "seed": seed} for seed in range(3)] + [{}]
    *bound, _ = together(lambda body: server.chat("hello", **off, **body), bodies)
    assert all(re.fullmatch(pattern, message["content"]) for message in bound), bound


def test_a_streamed_tool_call_follows_its_budget_of_reasoning(server):
    """A random model calls no tool by itself, so a grammar spells one in the maker's own format."""
    if server.method == "mtp":
        call = '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜>'
        call = f"<｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>"
        text = "Weather?"
    else:
        call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
        text = "Weather? <think>"
    markers, messages = server.tokenizer.get_added_vocab(), [{"role": "user", "content": text}]
    prompt = server.tokenizer.apply_chat_template(messages, add_generation_prompt=True, thinking=True)[
        "input_ids"
    ]
    spent = prompt[::-1].index(markers["<think>"])  # what follows it in the prompt counts as thinking
    deltas = [
        chunk["delta"]
        for chunk in server.stream(
            "/v1/chat/completions",
            messages=messages,
            tools=[WEATHER],
            chat_template_kwargs={"thinking": True},
            thinking_token_budget=spent + 5,
            logit_bias={
                **dict.fromkeys(markers.values(), -100),
                server.tokenizer.convert_tokens_to_ids("z"): 20,
            }
            | {token: 10 for marker, token in markers.items() if "tool" in marker},
            structured_outputs={"choice": [call]},
            temperature=0,
            max_tokens=120,
        )
    ]
    calls = [part["function"] for delta in deltas for part in delta.get("tool_calls") or ()]
    assert "".join(delta.get("reasoning") or "" for delta in deltas) == "zzzzz", deltas
    assert "".join(part.get("name") or "" for part in calls) == "weather", deltas
    assert json.loads("".join(part.get("arguments") or "" for part in calls)) == {"city": "Oslo"}


def test_a_text_response_format_is_answered(server):
    assert server.chat("hello", response_format={"type": "text"}, max_tokens=3)["role"] == "assistant"


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [512]},
        {"prompt": [-1]},
        {"prompt": []},
        {"prompt": [5] * 600},
        {"logit_bias": {"512": 1}},
        {"allowed_token_ids": [9999]},
        {"stop_token_ids": [9999], "min_tokens": 2},
        {"bad_words": ["x" * 20000]},
        {"min_tokens": 2**63},
        {"seed": 2**64},
        {"temperature": -1},
    ],
    ids=lambda body: next(iter(body)),
)
def test_a_bad_request_gets_a_400_and_the_server_goes_on(server, body):
    assert server.client.post("/v1/completions", json={"prompt": PROMPT} | body).status_code == 400
    assert len(server.complete(PROMPT, 2)["token_ids"]) == 2


@pytest.mark.parametrize(
    "body",
    [
        {"top_k": 2**40},
        {"seed": -(2**63)},
        {"temperature": 1e-30},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"allowed_token_ids": [1], "min_tokens": 2},
        {"logprobs": 20, "prompt_logprobs": 20, "echo": True},
        {"thinking_token_budget": 2**62},
    ],
    ids=lambda body: next(iter(body)),
)
def test_an_extreme_request_is_answered_or_refused_and_the_server_goes_on(server, body):
    response = server.client.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 3} | body)
    assert response.status_code in (200, 400)
    assert len(server.complete(PROMPT, 2)["token_ids"]) == 2


@pytest.mark.full
def test_a_short_soak(server):
    soak = Soak(server)
    soak.load(range(48), 16, judge_every=12)
    assert len(soak.kinds) == 6
    soak.check_idle()
    soak.check_answers()


def test_the_profiler_routes_write_a_trace(server):
    assert server.client.post("/start_profile").is_success
    server.complete(PROMPT, 2)
    assert server.client.post("/stop_profile").is_success
    if server.device == "cpu":  # torch_npu's profiler cannot record without the real driver
        (trace,) = server.traces.glob("dp0_rank0*")
        assert b"aten::argmax" in gzip.decompress(trace.read_bytes())
    assert len(server.complete(PROMPT, 2)["token_ids"]) == 2
