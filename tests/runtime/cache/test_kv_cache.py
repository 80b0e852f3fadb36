from itertools import pairwise

import pytest
import torch

from ascend_zoo.layers import Layer
from ascend_zoo.runtime.cache.kv_cache import KVCache
from ascend_zoo.runtime.types import Options
from tests.support.engine import Engine, load, plan
from tests.support.families import NARROW
from tests.support.miniatures import miniature


def test_no_cache_reaches_2_to_the_32_values():
    caches = KVCache(plan(miniature("deepseek_v3_2", **NARROW)).layers[0].find(Layer), Options(4, 96, 512))
    most = caches.max_blocks(padding_slots=4)
    caches.allocate(most, 4, torch.device("meta"))
    assert 2**32 - 128 * 512 <= max(cache.pages.numel() for cache in caches.paged.values()) < 2**32
    with pytest.raises(ValueError, match=f"lower --num-gpu-blocks-override to {most}"):
        caches.allocate(most + 1, 4, torch.device("cpu"))


@pytest.mark.parametrize(
    ("name", "sizes", "kinds"),
    [("deepseek_v3_2", NARROW, ["full"]), ("qwen3_next", {}, ["full", "state"])],
)
def test_every_cache_is_an_aligned_part_of_one_allocation(name, sizes, kinds):
    caches = Engine(*load(miniature(name, **sizes), mtp=True), drafts=1).runner.caches
    assert [group.kind for group in caches.groups] == kinds
    assert sorted(name for group in caches.groups for name in group.layer_names) == sorted(
        caches.paged | caches.states
    )
    pages = [cache.pages for cache in caches.paged.values()]
    tails = {state.tails.data_ptr(): state.tails for state in caches.states.values()}
    matrices = [state.matrices for state in caches.states.values()]
    for tensor in (*pages, *tails.values(), *matrices):
        assert tensor.untyped_storage().data_ptr() == caches.buffer.data_ptr()
        assert (tensor.data_ptr() - caches.buffer.data_ptr()) % 512 == 0
    apart = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in (*pages, *tails.values()))
    assert all(end <= start for (_, end), (start, _) in pairwise(apart))
