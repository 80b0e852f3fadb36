"""Sparse attention, where ranks trade their heads of every query for every head of their own queries."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_zoo.layers.attention.sparse import Share
from ascend_zoo.parallel import Group, Layout
from tests.parallel.checks import check
from tests.support.families import NARROW
from tests.support.miniatures import INT8_CACHES, miniature, rounding


def seen(query_ends, kv_lengths):
    """Each query's request, and how many keys the operators let it see."""
    counts = np.diff(query_ends, prepend=0)
    return [
        (request, length - later)
        for request, (count, length) in enumerate(zip(counts, kv_lengths.tolist(), strict=True))
        for later in reversed(range(count))
    ]


def test_each_query_is_on_one_rank_and_sees_the_same_keys_there():
    random, traded = np.random.default_rng(0), 0
    for _ in range(200):
        size, counts = int(random.integers(2, 9)), random.integers(1, 20, random.integers(1, 6))
        ends = torch.tensor(counts.cumsum()).int()
        lengths = torch.tensor(counts + random.integers(0, 50, len(counts))).int()
        batch = SimpleNamespace(slots=range(ends[-1]), query_ends=ends, kv_lengths=lengths, block_table=None)
        shares = [Share.of(batch, Group(rank, size)) for rank in range(size)]
        (split,) = {share.ranks.size for share in shares}
        parts = [seen(share.where["query_ends"], share.where["kv_lengths"]) for share in shares[:split]]
        assert all(parts) and [query for part in parts for query in part] == seen(ends, lengths)
        for share, part in zip(shares, parts, strict=False):
            with_keys = share.where["kv_lengths"].nonzero()[:, 0].tolist()
            assert set(with_keys) == {request for request, _ in part}
        traded += split > 1
    assert 100 < traded < 200


@pytest.mark.parametrize(("name", "overrides", "tp"), [("deepseek_v3_2", NARROW, 4), ("glm5", {}, 2)])
def test_prompts_and_graphs_that_trade_match_transformers(ranks, name, overrides, tp):
    check(ranks, Layout(tp=tp), miniature(name, **overrides), trade_from=1)


def test_ranks_that_trade_read_int8_caches(ranks):
    folder = rounding(miniature("deepseek_v3_2", **NARROW))
    check(ranks, Layout(tp=2), folder, trade_from=1, int8_caches=INT8_CACHES)
