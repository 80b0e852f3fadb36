"""DeepSeek V2, V2-Lite and V3 through `vllm serve`, and V3 with MTP."""

import pytest

from tests.support.miniatures import miniature
from tests.support.serving.server import SMALL, Server, check_parity, check_prefix_hits, on, speculate


@pytest.fixture(
    scope="module",
    params=[
        on("npu", "deepseek_v3", "bf16", "mtp", full=True),
        on("cpu", "deepseek_v3", "w8a8", "mtp", full=True),
        on("npu", "deepseek_v2_lite", "bf16", "plain", full=True),
        on("cpu", "deepseek_v2", "fp8", "plain", full=True),
    ],
)
def server(request):
    device, name, form, feature = request.param
    flags = speculate("deepseek_mtp", 3) if feature == "mtp" else ()
    with Server(miniature(name, form), *SMALL, *flags, device=device) as running:
        running.drafts = bool(flags)
        yield running


def test_parity(server):
    check_parity(server)
    if server.drafts:
        assert server.metric("spec_decode_num_draft_tokens_total") > 0


def test_parity_on_prefix_hits(server):
    check_prefix_hits(server)
