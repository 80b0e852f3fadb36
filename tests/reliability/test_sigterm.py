"""SIGTERM to the first process ends them all."""

import time

import pytest

from tests.reliability.soak import survivors_of_sigterm
from tests.support.miniatures import miniature
from tests.support.server import SMALL, Server

TENSOR, REPLICAS = ("--tensor-parallel-size", "2"), ("--data-parallel-size", "2", "--enable-expert-parallel")


def test_between_requests():
    with Server(miniature("qwen3_moe"), *SMALL, *TENSOR) as server:
        server.complete([5], 2)
        assert not survivors_of_sigterm(server)


@pytest.mark.full
@pytest.mark.parametrize("flags", [TENSOR, REPLICAS], ids=["tp", "dp"])
def test_in_the_middle_of_a_stream(flags):
    """This sometimes fails, by the known fault in docs/reliability.md."""
    with Server(miniature("qwen3_moe"), *SMALL, *flags) as server:
        stream = server.stream("/v1/completions", prompt=[5], max_tokens=500, ignore_eos=True)
        next(stream)
        assert not survivors_of_sigterm(server)
        stream.close()


@pytest.mark.full
def test_while_the_workers_start():
    with Server(miniature("qwen3_moe"), *SMALL, *TENSOR, wait=False) as server:
        while server.running and "Worker" not in server.log:
            time.sleep(0.02)
        assert "startup complete" not in server.log
        assert not survivors_of_sigterm(server)
