"""Launches, copies and waits, counted on the virtual NPU."""

import subprocess
from pathlib import Path

import pytest

from ascend_zoo.parallel import Layout
from tests.speed import work
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.paths import ROOT, VIRTUAL_NPU
from tests.support.ranks import Ranks


def test_on_one_rank(tmp_path):
    checks = Path(__file__).with_name("on_device.py")
    command = [VIRTUAL_NPU, "--trace", tmp_path / "trace", "pytest", "-q", "-p", "no:cacheprovider", checks]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.full
def test_one_replay_on_each_rank_under_tp_ep_and_dp(tmp_path):
    ranks = Ranks(2, work, virtual=["--soc", "a3", "--trace", tmp_path / "trace"])
    sparse, dense = miniature("deepseek_v3_2", "w8a8", **NARROW), miniature("qwen3_moe")
    try:
        ranks.run(Layout(tp=2, sequence_parallel=True), work.check_one_replay, dense)
        ranks.run(Layout(dp=2), work.check_one_replay, dense)
        for split in ({"tp": 2}, {"dp": 2}):
            layout = Layout(**split, expert_parallel=True, hardware="a3")
            ranks.run(layout, work.check_one_replay, sparse, mtp=True)
    finally:
        ranks.stop()
