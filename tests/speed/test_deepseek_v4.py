from pathlib import Path

import pytest

from ascend_zoo.parallel import Layout
from tests.speed import work
from tests.support.miniatures import miniature
from tests.support.ranks import Ranks
from tests.support.virtual_npu import run_on_device


@pytest.mark.full
def test_on_the_virtual_npu(tmp_path):
    run_on_device(Path(__file__).with_name("deepseek_v4_on_device.py"), tmp_path / "trace")


@pytest.mark.full
def test_one_replay_on_each_rank_under_tp_ep_and_dp(tmp_path):
    ranks = Ranks(2, work, virtual=["--soc", "a3", "--trace", tmp_path / "trace"])
    try:
        for split in ({"tp": 2}, {"dp": 2}):
            layout = Layout(**split, expert_parallel=True, hardware="a3")
            ranks.run(layout, work.check_one_replay, miniature("deepseek_v4", "fp8"), mtp=True)
    finally:
        ranks.stop()
    assert "aicpu capture:" not in (tmp_path / "trace").read_text()
