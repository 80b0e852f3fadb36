"""The short end-to-end set, which `tools/upstream` runs under other releases of vLLM."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engine import random_tokens
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.serving.core import prefill_first
from tests.support.serving.server import (
    SMALL,
    Server,
    assert_parity,
    check_parity,
    check_prefix_hits,
    output_sample,
    speculate,
)

pytestmark = pytest.mark.full


@pytest.fixture(scope="module", params=["deepseek_v3_2", "qwen3_next"])
def server(request):
    """Between them: pages of unequal widths, recurrent states, two schedulers, and too few blocks for all."""
    if request.param == "deepseek_v3_2":
        folder, blocks, flags = miniature(request.param, **NARROW), 12, speculate("mtp", 2)
    else:
        ngram = speculate("ngram", 2, prompt_lookup_min=1, prompt_lookup_max=2)
        folder, blocks, flags = miniature(request.param), 24, (*ngram, *prefill_first())
    flags = *flags, *SMALL, "--num-gpu-blocks-override", blocks, "--kv-offloading-size", 0.05
    with Server(folder, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as running:
        yield running


def test_parity(server):
    check_parity(server)


def test_parity_on_prefix_hits(server):
    check_prefix_hits(server)


def test_parity_on_a_prefix_from_host_memory(server):
    prompt = random_tokens(270, 2000)
    server.complete(prompt, 1)
    # It succeeds once no copy holds a block.
    assert any(server.post("/reset_prefix_cache")["success"] or time.sleep(0.1) for _ in range(100))
    answer = server.complete(prompt, 24, logprobs=0, temperature=1, seed=0)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
    assert_parity(server.model, reloaded=[output_sample(prompt, answer)])


def test_graphs_reach_the_largest_batch(server):
    assert "Decode graphs for batches of [1, 2, 4, 6]" in server.log


def test_a_grammar_holds_beside_drafts(server):
    """The n-gram drafts are right, and under prefill-first the request sits out the others' prompts."""
    body = {"prompt": [5], "max_tokens": 80, "structured_outputs": {"regex": "#{60}"}}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.complete, **body, ignore_eos=False)
        while not answer.done():
            server.complete(random_tokens(9, 0), 1)
    assert answer.result()["text"] == "#" * 60
