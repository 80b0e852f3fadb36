"""Latent attention's cache, in 16 bits or in int8, and the matrices that absorb its keys and values."""

from typing import Any

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.kernels.limits import MLA_HEADS, PACKED_PARTS, PACKED_SIZE, TILE_SIZE
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.cache import PagedCache
from ascend_zoo.layers.linear import ColumnLinear
from ascend_zoo.layers.lora import LowRankByHead, takes_adapters
from ascend_zoo.quantization.dequantize import read_float


class AbsorbedLowRank(LowRankByHead):
    """kv_b_proj's B·A, absorbed like its weight. A query's keys all have the query's own adapter."""

    def of_queries(self, q: Tensor) -> Tensor:
        low = torch.bmm(q.transpose(0, 1), self.b_by_head(q.shape[1])[:, : q.shape[2]]).transpose(0, 1)
        return kernels.linear(self.own_adapter(low).flatten(0, 1), self.all_a.T).unflatten(0, q.shape[:2])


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
        if (heads := shard.height // sum(self.sizes)) not in MLA_HEADS:
            raise ValueError(
                f"Latent attention takes a power of two of heads on each rank, not {heads}; "
                "choose another --tensor-parallel-size"
            )
        w_k, w_v = read_float(shard).unflatten(0, (-1, sum(self.sizes))).split(self.sizes, 1)
        self.w_k, self.w_v = weights.put(w_k, weights.dtype), weights.put(w_v.mT, weights.dtype)
        # A bias on the latent or on kv_b_proj shifts all of a query's scores equally, so only values change.
        self.value_bias, shifts = None, []
        if weights.adds("kv_a_layernorm.bias"):
            shifts.append(w_v.float() @ weights.read("kv_a_layernorm.bias", shard.inputs).float())
        if shard.has_bias:
            shifts.append(shard.channels("bias").view(len(w_v), -1)[:, self.sizes[0] :].float())
        if shifts:
            self.value_bias = weights.put(torch.stack(shifts).sum(0), weights.dtype)
        self.lora = AbsorbedLowRank(shard) if takes_adapters(shard.weights) else None
        for cache in self.find(PagedCache).values():
            cache.load(weights)

    def absorb(self, q: Tensor) -> Tensor:
        """q [T, heads, nope] times W_k, which makes it a query for latents: [T, heads, 512]."""
        absorbed = kernels.head_matmul(q, self.w_k)
        return absorbed.add_(self.lora.of_queries(q)) if self.lora else absorbed

    def values(self, attended: Tensor) -> Tensor:
        """Attended latents [T, heads, 512] times W_v: [T, heads, value]."""
        values = kernels.head_matmul(attended, self.w_v)
        return values.add_(self.lora.of_heads(attended, self.sizes[0])) if self.lora else values

    def read(self, slots: Tensor) -> tuple[Tensor, ...]:
        """The latents [S, 512] and rotary keys [S, 64] at these slots."""
        return tuple(cache.flatten(0, 2).index_select(0, slots) for cache in self.pages)

    @property
    def pages(self) -> tuple[Tensor, Tensor]:
        return self.content.pages, self.rotary.pages


class Int8Latents(Latents):
    """A token's latent in int8, with a scale for each 128 values, in one row with its 16-bit rotary key."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.content = PagedCache(1, PACKED_SIZE, torch.int8)
        del self.rotary

    def read(self, slots: Tensor) -> tuple[Tensor, ...]:
        rows = self.content.pages.flatten(0, 2).index_select(0, slots)
        values, rope, scales = (part.contiguous() for part in rows.split_with_sizes(PACKED_PARTS, 1))
        latents = values.unflatten(1, (-1, TILE_SIZE)) * scales.view(torch.float32)[..., None]
        return latents.flatten(1).to(self.w_k.dtype), rope.view(self.w_k.dtype)

    @property
    def pages(self) -> tuple[Tensor, Tensor]:
        return self.content.pages, self.w_k.new_empty(0)
