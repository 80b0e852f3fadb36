"""The real torch_npu wrappers, with graphs. A host wait during a capture would raise."""

from dataclasses import replace

import pytest

from ascend_zoo.parallel import Layout
from tests.parallel import work
from tests.parallel.checks import check
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.ranks import Ranks


@pytest.mark.full
def test_each_exchange_and_the_fused_products(tmp_path):
    trace, layout = tmp_path / "trace", Layout(tp=2, expert_parallel=True, hardware="a3")
    ranks, brief = Ranks(2, work, virtual=["--soc", "a3", "--trace", trace]), {"lengths": (2, 41)}
    try:
        fused = check(
            ranks, replace(layout, sequence_parallel=True), miniature("deepseek_v3", "w8a8"), **brief
        )
        others = check(ranks, replace(layout, sequence_parallel=True), miniature("qwen3_moe"), **brief)
        events = trace.read_text()
        check(ranks, Layout(tp=2), miniature("deepseek_v3_2", **NARROW), lengths=(2, 70), min_queries_saved=1)
        sparse = trace.read_text()
        check(ranks, Layout(dp=2, expert_parallel=True), miniature("qwen3_moe"), **brief)
    finally:
        ranks.stop()
    assert (fused.exchanges, others.exchanges) == ({"fused"}, {"all_gather", "all_to_all"})
    for operator in (
        "MoeDistributeDispatch",
        "MoeDistributeCombine",
        "AllGatherMatmul",
        "MatmulReduceScatter",
    ):
        assert f"launch capture:aclnn{operator}" in events
    assert "collective alltoall" in events and "capture:alltoall" not in events and "replay graph" in events
    assert "capture:alltoall" in sparse, "sparse attention trades heads for queries in a graph"
    assert "capture:alltoall" in trace.read_text().removeprefix(sparse), "replicas split the head in a graph"
