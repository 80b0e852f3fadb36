import pytest
import torch

from ascend_zoo.layers import Layer
from ascend_zoo.runtime.cache.kv_cache import KVCache
from ascend_zoo.runtime.types import Options
from tests.support.engine import plan
from tests.support.families import NARROW
from tests.support.miniatures import miniature


def test_no_cache_reaches_2_to_the_32_values():
    caches = KVCache(plan(miniature("deepseek_v3_2", **NARROW)).layers[0].find(Layer), Options(4, 96, 512))
    most = caches.most_blocks(padding_slots=4)
    caches.allocate(most, 4, torch.device("meta"))
    assert 2**32 - 128 * 512 <= max(cache.pages.numel() for cache in caches.paged.values()) < 2**32
    with pytest.raises(ValueError, match=f"lower --num-gpu-blocks-override to {most}"):
        caches.allocate(most + 1, 4, torch.device("cpu"))
