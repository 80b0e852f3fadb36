"""The usual V3.2 launch in miniature, from a wheel, with a replica that loads late."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support.miniatures import miniature
from tests.support.paths import ROOT
from tests.support.serving import late
from tests.support.serving.server import SMALL, Server, check_clean_start, check_parity, speculate


@pytest.mark.full
@pytest.mark.timeout(900)
def test_v3_2_in_w8a8_with_mtp_graphs_and_two_replicas(source, build, tmp_path, monkeypatch):
    site = tmp_path / "site"
    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps", "--compile-bytecode"]
    subprocess.run([*install, "--target", site, build(source)], check=True)
    (site / "tests").symlink_to(ROOT / "tests")  # for the late worker
    monkeypatch.chdir(tmp_path)
    layout = ("--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "1")
    flags = (*layout, *speculate("mtp", 2), *SMALL, *late.FLAGS)
    env = late.ENV | {"PYTHONPATH": str(site), "TASK_QUEUE_ENABLE": "1"}
    with Server(miniature("deepseek_v3_2", "w8a8"), *flags, device="npu", env=env, spawn=True) as server:
        assert server.log.count(f"Loading late, with the package in {site}") == 1
        assert "Tried the operators" in server.log and "failed its trial" not in server.log
        check_clean_start(server)
        check_parity(server)
        assert any(kind == "replay" for kind, *_ in server.trace())
