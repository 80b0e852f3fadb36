"""Launches, copies and waits, counted on the virtual NPU."""

from pathlib import Path

import pytest

from ascend_zoo.parallel import Layout
from tests.speed import work
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.ranks import Ranks
from tests.support.virtual_npu import run_on_device


def test_on_one_rank(tmp_path):
    run_on_device(Path(__file__).with_name("on_device.py"), tmp_path / "trace")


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
