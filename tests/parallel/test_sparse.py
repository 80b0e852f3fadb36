"""Sparse attention, where ranks exchange their heads of every query for every head of their own queries."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_zoo.layers.attention.sparse import QueryShard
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
    random, exchanged = np.random.default_rng(0), 0
    for _ in range(200):
        size, counts = int(random.integers(2, 9)), random.integers(1, 20, random.integers(1, 6))
        ends = torch.tensor(counts.cumsum()).int()
        lengths = torch.tensor(counts + random.integers(0, 50, len(counts))).int()
        batch = SimpleNamespace(
            slot_mapping=range(ends[-1]), query_ends=ends, kv_lengths=lengths, block_table=None
        )
        shards = [QueryShard.split(batch, Group(rank, size)) for rank in range(size)]
        (split,) = {shard.ranks.size for shard in shards}
        parts = [seen(shard.paging["query_ends"], shard.paging["kv_lengths"]) for shard in shards[:split]]
        assert all(parts) and [query for part in parts for query in part] == seen(ends, lengths)
        for shard, part in zip(shards, parts, strict=False):
            with_keys = shard.paging["kv_lengths"].nonzero()[:, 0].tolist()
            assert set(with_keys) == {request for request, _ in part}
        exchanged += split > 1
    assert 100 < exchanged < 200


@pytest.mark.parametrize(
    ("name", "overrides", "tp"),
    [pytest.param("deepseek_v3_2", NARROW, 4, marks=pytest.mark.full), ("glm5", {}, 2)],
)
def test_prompts_and_graphs_that_split_queries_match_transformers(ranks, name, overrides, tp):
    check(ranks, Layout(tp=tp), miniature(name, **overrides), min_queries_saved=1)


def test_ranks_that_split_queries_read_int8_caches(ranks):
    folder = rounding(miniature("deepseek_v3_2", **NARROW))
    check(ranks, Layout(tp=2), folder, min_queries_saved=1, int8_caches=INT8_CACHES)
