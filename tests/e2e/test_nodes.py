"""Two "nodes" on loopback, by vLLM's multiprocess executor and by Ray."""

import os
import secrets
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.miniatures import miniature
from tests.support.serving.server import SMALL, Server, check_death, check_parity, command_for, free_port

pytestmark = pytest.mark.full


def test_two_launchers_and_an_end_when_the_second_nodes_rank_dies():
    common = (miniature("qwen3_moe"), *SMALL, "-tp", "2", "--enable-expert-parallel", "--nnodes", "2")
    common += ("--master-addr", "127.0.0.1", "--master-port", free_port())
    with (
        Server(*common, "--node-rank", "1", "--headless", wait=False) as second,
        Server(*common, "--node-rank", "0") as first,
    ):
        check_parity(first)
        check_death(first, second)


@contextmanager
def ray_head(env):
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        flags = [
            "--head",
            "--block",
            "--node-ip-address=127.0.0.1",
            f"--port={port}",
            f"--temp-dir={scratch}",
        ]
        flags += [
            "--disable-usage-stats",
            "--include-dashboard=false",
            "--num-cpus=1",
            '--resources={"NPU": 2}',
        ]
        flags += ["--object-store-memory=100000000"]
        # Without this file in its home, Ray asks cloud metadata addresses where it runs, statistics or not.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        env = os.environ | env | {"HOME": scratch}
        head = psutil.Popen([*command_for("cpu", "ray"), "start", *flags], env=env)
        try:
            while head.poll() is None and not Path(scratch, "ray_current_cluster").exists():
                time.sleep(0.5)
            assert head.poll() is None, "Ray's head did not start"
            yield f"127.0.0.1:{port}"
        finally:
            for process in [*head.children(recursive=True), head] if head.poll() is None else []:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def test_ray():
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # whatever the system, this keeps Ray on loopback
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    flags = (*SMALL, "-tp", "2", "--distributed-executor-backend", "ray")
    with (
        ray_head(env) as address,
        Server(miniature("llama"), *flags, env=env | {"RAY_ADDRESS": address}, spawn=True) as server,
    ):
        check_parity(server)
