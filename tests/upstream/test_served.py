"""The short end-to-end set, which `tools/upstream` runs under other releases of vLLM."""

import re

import pytest

from tests.support.miniatures import miniature
from tests.support.server import SMALL, Server, check_parity, check_prefix_hits, speculate, together

pytestmark = pytest.mark.full


@pytest.fixture(scope="module", params=["deepseek_v3_2", "qwen3_next"])
def server(request):
    """Between them: pages of unequal widths, recurrent states, drafts, and too few blocks for all."""
    blocks = {"deepseek_v3_2": 12, "qwen3_next": 24}[request.param]
    flags = (*SMALL, *speculate("mtp", 2), "--num-gpu-blocks-override", blocks)
    with Server(miniature(request.param), *flags) as running:
        yield running


def test_parity(server):
    check_parity(server)


def test_parity_on_prefix_hits(server):
    check_prefix_hits(server)


def test_graphs_reach_the_largest_batch(server):
    assert "Decode graphs for batches of [1, 2, 4, 6]" in server.log


def test_a_grammar_holds_beside_drafts(server):
    pattern = "[a-f]{6}-[0-9]{6}"

    def ask(seed):
        body = {"structured_outputs": {"regex": pattern}, "ignore_eos": False}
        return server.complete([5 + seed], 16, temperature=1, seed=seed, **body)["text"]

    assert all(re.fullmatch(pattern, text) for text in together(ask, range(4)))
