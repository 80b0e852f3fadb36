"""GLM-5 through `vllm serve`."""

import pytest

from tests.support.miniatures import miniature
from tests.support.serving.server import SMALL, Server, check_parity, check_prefix_hits, on, speculate


@pytest.fixture(scope="module", params=[on("cpu", "plain", full=True), on("npu", "mtp", full=True)])
def server(request):
    device, feature = request.param
    flags = speculate("mtp", 2) if feature == "mtp" else ()
    with Server(miniature("glm5"), *SMALL, *flags, device=device) as running:
        yield running


def test_parity(server):
    check_parity(server)


def test_parity_on_prefix_hits(server):
    check_prefix_hits(server)
