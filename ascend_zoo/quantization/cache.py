"""C8: keys and values cached as round(x / kv_cache_scale + kv_cache_offset), channel by channel."""

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights


def load_cache_scale(weights: Weights, heads: int, size: int) -> kernels.CacheScale:
    """This rank's heads of the scales that are stored under k_proj or v_proj."""
    index = (weights.mesh.tp.share(heads * size, size),)
    scale = weights.read("kv_cache_scale", heads * size, index=index).to(weights.dtype)
    offset = weights.read("kv_cache_offset", heads * size, index=index)
    weights.require(scale > 0, "kv_cache_scale", "positive")
    weights.require(offset % 1 == 0, "kv_cache_offset", "whole numbers")
    return kernels.CacheScale(*map(weights.put, kernels.CacheScale.of(scale, offset, weights.dtype)))
