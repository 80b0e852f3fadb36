"""The output head, split over neighbouring replicas."""

import pytest
import torch

from ascend_zoo.parallel import Layout, Mesh
from tests.parallel import work
from tests.support.families import NARROW
from tests.support.miniatures import miniature, reference, without_choices


@pytest.mark.parametrize(
    ("layout", "rows", "read"),
    [
        (Layout(dp=4), 3, 128),
        (Layout(tp=2, dp=2), 64, 128),
        (Layout(dp=2), 65, 510),
        (Layout(dp=3), 1, 509),
    ],
)
@torch.no_grad()
def test_each_replica_gets_its_own_logits_and_reads_only_its_part(ranks, layout, rows, read):
    folder = miniature("qwen3_moe", vocab_size=509)
    head = reference(folder).model(torch.float32).lm_head
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(layout.dp, rows, head.weight.shape[1], generator=generator).bfloat16()
    for rank, (logits, weight_rows) in enumerate(ranks.run(layout, work.head, folder, hidden)):
        torch.testing.assert_close(
            logits.float(), head(hidden[rank // layout.tp].float()), rtol=0.01, atol=0.01
        )
        assert weight_rows == read


@pytest.mark.full
def test_drafts_through_a_split_head(ranks):
    ranks.run(
        Layout(dp=2, expert_parallel=True), work.mtp, without_choices(miniature("deepseek_v3", **NARROW))
    )


@pytest.mark.parametrize(
    ("layout", "size"),
    [(Layout(dp=32), 8), (Layout(tp=2, dp=6), 2), (Layout(tp=2, pp=2, dp=4), 2), (Layout(tp=8, dp=2), 1)],
)
def test_the_split_stays_within_eight_devices(layout, size):
    assert Mesh.of(layout, layout.ranks - 1).head.size == size
