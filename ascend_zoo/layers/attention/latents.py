"""Latent attention's cache, in 16 bits or in int8, and the matrices that absorb its keys and values."""

from typing import Any

import torch
from torch import Tensor

from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.kernels.limits import MLA_HEADS, PACKED_SIZE
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.cache import PagedCache
from ascend_zoo.layers.linear import ColumnLinear


class Latents(Layer):
    """The latent cache, and kv_b_proj split into W_k [heads, nope, 512] and W_v [heads, 512, value]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.sizes = [config.qk_nope_head_dim, config.v_head_dim]
        width = config.num_attention_heads * sum(self.sizes)
        self.kv_b_proj = ColumnLinear(config.kv_lora_rank, width, unit=sum(self.sizes))
        self.content = PagedCache(1, config.kv_lora_rank)
        self.rotary = PagedCache(1, config.qk_rope_head_dim)

    def load(self, weights: Weights) -> None:
        (shard,) = self.kv_b_proj.shards(weights / "kv_b_proj")
        if shard.scheme != "FLOAT":
            raise CheckpointError(f"{shard.weights.name} is {shard.scheme}; leave it out of quantization")
        if (heads := shard.height // sum(self.sizes)) not in MLA_HEADS:
            raise ValueError(
                f"Latent attention takes a power of two of heads on each rank, not {heads}; "
                "choose another --tensor-parallel-size"
            )
        w_k, w_v = shard.matrix().unflatten(0, (-1, sum(self.sizes))).split(self.sizes, 1)
        self.w_k, self.w_v = weights.put(w_k, weights.dtype), weights.put(w_v.mT, weights.dtype)
        # A bias on the latent or on kv_b_proj shifts all of a query's scores equally, so only values change.
        self.value_bias, shifts = None, []
        if weights.adds("kv_a_layernorm.bias"):
            shifts.append(w_v.float() @ weights.read("kv_a_layernorm.bias", shard.inputs).float())
        if shard.has_bias:
            shifts.append(shard.channels("bias").view(len(w_v), -1)[:, self.sizes[0] :].float())
        if shifts:
            self.value_bias = weights.put(torch.stack(shifts).sum(0), weights.dtype)
        for cache in self.find(PagedCache).values():
            cache.load(weights)

    @property
    def pages(self) -> tuple[Tensor, Tensor]:
        return self.content.pages, self.rotary.pages


class Int8Latents(Latents):
    """A token's latent in int8, with a scale for each 128 values, in one row with its 16-bit rotary key."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.content = PagedCache(1, PACKED_SIZE, torch.int8)
        del self.rotary

    @property
    def pages(self) -> tuple[Tensor, Tensor]:
        return self.content.pages, self.w_k.new_empty(0)
