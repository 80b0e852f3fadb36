"""DeepSeek V3.2 through `vllm serve`, in the three forms that users have."""

import pytest

from tests.support.miniatures import SPARSE_C8, miniature, rounding, widened
from tests.support.paths import FIXTURES
from tests.support.serving.server import SMALL, Server, check_parity, check_prefix_hits, decode_events, on

FLAGS = {
    "bf16": (),
    "fp8": (),
    "fp8as16": ("--additional-config", '{"fp8_weights": "bf16"}', "--enforce-eager"),
    "c8": SPARSE_C8,
    "w8a8": (),
    "w8a8flag": ("--quantization", "ascend", "--no-async-scheduling"),
}


@pytest.fixture(
    scope="module",
    params=[
        on("npu", "bf16", full=True),
        on("cpu", "fp8", full=True),
        on("npu", "w8a8", shared=True, full=True),
        on("cpu", "bf16", full=True),
        on("npu", "c8", full=True),
        on("npu", "fp8", full=True),
        on("npu", "fp8as16", full=True),
        on("cpu", "w8a8flag", full=True, shared=True),
    ],
)
def server(request):
    device, form = request.param
    if form.startswith("w8a8"):
        folder = FIXTURES / "deepseek_v32-w8a8"
    elif form == "c8":
        folder = rounding(miniature("deepseek_v3_2"))
    else:
        folder = miniature("deepseek_v3_2", form.removesuffix("as16"))
        folder = widened(folder) if form == "fp8as16" else folder
    with Server(folder, *SMALL, *FLAGS[form], device=device) as running:
        running.form = form
        yield running


def test_parity(server):
    check_parity(server)


def test_parity_on_prefix_hits(server):
    check_prefix_hits(server)


def test_the_conversion_of_fp8_is_logged_once(server):
    assert server.log.count("become int8 while loading") == (server.form == "fp8")


def test_a_decode_step_is_one_replay_and_one_wait(server):
    if server.device == "cpu":
        assert "Decode graphs for batches of [1, 2, 4, 6]" in server.log
    elif server.form == "fp8as16":
        events = decode_events(server, 20)
        assert (events["replay"], events["wait"]) == (0, 20)
    else:
        assert decode_events(server, 20) == {"replay": 20, "wait": 20, "copy": 40}
