"""DeepSeek V3.2 W8A8 through `vllm serve`, under the prefill-first scheduler."""

import re
from itertools import groupby

import pytest

from tests.support.engine import random_tokens
from tests.support.paths import FIXTURES
from tests.support.serving.core import prefill_first
from tests.support.serving.server import SMALL, Server, check_parity, speculate

pytestmark = [pytest.mark.full, pytest.mark.shared]
EAGER = (*prefill_first(), "--enforce-eager")
GRAPHS = prefill_first(torchair_graph_config={"enabled": True})
MTP = speculate("mtp", 2)
LAUNCHES = {"eager": EAGER, "eager-mtp": (*EAGER, *MTP), "graphs": GRAPHS, "graphs-mtp": (*GRAPHS, *MTP)}


@pytest.fixture(scope="module", params=LAUNCHES)
def server(request):
    flags = (*LAUNCHES[request.param], "--enable-logging-iteration-details")
    with Server(FIXTURES / "deepseek_v32-w8a8", *SMALL, *flags) as running:
        running.name = request.param
        yield running


def test_parity(server):
    check_parity(server)
    assert ("Decode graphs for batches of no" in server.log) == ("eager" in server.name)
    assert "mtp" not in server.name or server.metric("spec_decode_num_draft_tokens_total")


def test_a_flood_of_prompts_holds_a_running_request_for_four_steps_at_a_time(server):
    before = len(server.log)
    running = server.stream("/v1/completions", prompt=[5, 6, 7], max_tokens=500, ignore_eos=True)
    next(running)
    server.complete([random_tokens(128, 50 + number) for number in range(16)], 1)
    running.close()
    decodes = re.findall(r"[1-9]\d* context tokens, (\d+) generation requests", server.log[before:])
    held = [len(list(steps)) for count, steps in groupby(decodes[1:]) if count == "0"]
    assert len(held) > 1 and max(held) == 4, decodes
