"""DeepSeek sparse attention: a light indexer picks the keys that latent attention then reads."""

from collections.abc import Collection, Iterable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.kernels.host.checks import MLA_HEADS
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.cache import PagedCache
from ascend_zoo.layers.linear import Linear
from ascend_zoo.layers.norm import LayerNorm
from ascend_zoo.layers.rope import Rotation
from ascend_zoo.models.deepseek_v2.mla import Int8Latents, LatentAttention, Queries
from ascend_zoo.parallel import Group, pad

WORTH_TRADING = 12  # reading this many queries' keys takes as long as the two exchanges


class Share(NamedTuple):
    """The queries that this rank attends for, which are `ranks.own_rows`, as a batch of their own.

    All heads read the same keys, so ranks that split the heads would each score and gather all of them.
    Given enough queries, they trade their heads of every query for every head of their own queries.
    A request with no query here has no keys either, which is the form that vllm-ascend runs.
    """

    ranks: Group
    where: dict[str, Tensor]

    @classmethod
    def of(cls, batch: Batch, ranks: Group) -> "Share":
        tokens, ends, lengths = len(batch.slots), batch.query_ends, batch.kv_lengths
        each = ranks.rows_each(tokens)
        if tokens - each < WORTH_TRADING or each * (ranks.size - 1) >= tokens:  # no rank may be left without
            ranks = Group()
        else:
            first = ranks.rank * each
            later, ends = (ends - (first + each)).clamp(min=0), (ends - first).clamp(0, each)
            lengths = (lengths - later) * (ends > torch.cat([ends.new_zeros(1), ends[:-1]]))
        return cls(ranks, {"block_table": batch.block_table, "query_ends": ends, "kv_lengths": lengths})

    def by_query(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """Each [T, heads, size] to [own rows, ranks * heads, size]."""
        ranks, rows = self.ranks, len(self.ranks.own_rows(parts[0]))
        if ranks.size == 1:
            return parts
        arrived = ranks.all_to_all(ranks.padded(torch.cat(parts, -1))).unflatten(0, (ranks.size, -1))
        parts = arrived.transpose(0, 1)[:rows].split([part.shape[-1] for part in parts], -1)
        return tuple(part.flatten(1, 2) for part in parts)

    def by_head(self, x: Tensor, tokens: int) -> Tensor:
        """The inverse, for one tensor."""
        ranks = self.ranks
        if ranks.size == 1:
            return x
        x = pad(x, ranks.rows_each(tokens)).unflatten(1, (ranks.size, -1)).transpose(0, 1)
        return ranks.all_to_all(x.contiguous().flatten(0, 1))[:tokens]


class Indexer(Layer):
    """Token t attends to the `index_topk` positions s ≤ t with the highest Σₕ w[t,h]·relu(q[t,h]·k[s]).

    The paper's positive factors on that sum change no ranking, so they are left out.
    Every rank holds all of it, and caches every key.
    """

    def __init__(self, config: Any, *, interleaved: bool) -> None:
        super().__init__()
        self.heads, size = config.index_n_heads, config.index_head_dim
        self.count, self.interleaved = config.index_topk, interleaved
        self.wq_b = Linear(config.q_lora_rank, self.heads * size)
        self.wk_weights = Linear(config.hidden_size, {"wk": size, "weights_proj": self.heads})
        self.k_norm = LayerNorm(size, 1e-6)
        self.keys = PagedCache(1, size)

    def forward(
        self, x: Tensor, compressed_query: Tensor, rope: Rotation, batch: Batch, share: Share
    ) -> Tensor:
        """Positions [own rows, 1, index_topk], padded with -1."""
        q = self.wq_b(compressed_query).unflatten(-1, (self.heads, -1))
        k, w = self.wk_weights.parts(x)
        q, k = rope(q, self.k_norm(k)[:, None], interleaved=self.interleaved)
        q, w = map(share.ranks.own_rows, (q, w))
        return self.select(q, k[:, 0], w, batch.slots, share)

    def select(self, q: Tensor, k: Tensor, w: Tensor, slots: Tensor, share: Share) -> Tensor:
        kernels.write_rows(self.keys.pages, k, slots)
        return kernels.select_positions(q, self.keys.pages, w, count=self.count, **share.where)


class Int8Indexer(Indexer):
    """Keys, and each head of a query, are int8 with a scale of their own.

    Both first pass through a Hadamard matrix, which keeps their products and spreads their outliers.
    """

    def __init__(self, config: Any, *, interleaved: bool) -> None:
        super().__init__(config, interleaved=interleaved)
        self.keys, self.scales = PagedCache(1, self.keys.size, torch.int8), PagedCache(1, 1, torch.float16)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        factors = [torch.tensor([[1, 1], [1, -1]])] * (self.keys.size.bit_length() - 1)
        self.hadamard = weights.put(reduce(torch.kron, factors) * self.keys.size**-0.5, weights.dtype)

    def select(self, q: Tensor, k: Tensor, w: Tensor, slots: Tensor, share: Share) -> Tensor:
        keys, scales = self.keys.pages, self.scales.pages
        k, scale = kernels.quantize_dynamic(kernels.linear(k, self.hadamard))
        kernels.write_rows(keys, k, slots)
        kernels.write_rows(scales, scale.half()[:, None], slots)
        q = kernels.linear(q.flatten(0, 1), self.hadamard).view(q.shape)
        return kernels.select_positions(q, keys, w, count=self.count, key_scales=scales, **share.where)


def has_indexer(config: Any, layer: int) -> bool:
    """Whether a layer runs an indexer of its own. The MTP layer, numbered after the rest, always does."""
    depth, listed = config.num_hidden_layers, getattr(config, "indexer_types", None)
    pattern, every = getattr(config, "index_topk_pattern", None), getattr(config, "index_topk_freq", None)
    offset = getattr(config, "index_skip_topk_offset", 2)
    kinds = ["shared" if max(n - offset + 1, 0) % max(every or 1, 1) else "full" for n in range(depth)]
    if pattern is not None:
        kinds = [{"F": "full", "S": "shared"}.get(kind, kind) for kind in pattern[:depth]]
    source = "index_topk_freq" if pattern is None else "index_topk_pattern"
    if listed and (pattern or (every or 1) > 1) and list(listed[:depth]) != kinds:
        raise CheckpointError(f"indexer_types and {source} in config.json disagree; delete one")
    kinds, source = (listed, "indexer_types") if listed else (kinds, source)
    if len(kinds) < depth or kinds[0] != "full" or set(kinds) - {"full", "shared"}:
        raise CheckpointError(
            f"{source} must make each of the {depth} layers full (F) or shared (S), and the first one full"
        )
    return layer >= depth or kinds[layer] == "full"


class SparseAttention(LatentAttention):
    """A layer without an indexer reads the positions that an earlier layer's chose."""

    def __init__(self, config: Any, indexer: Indexer | None) -> None:
        super().__init__(config)
        self.indexer, self.follows_earlier_layer = indexer, indexer is None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        if self.indexer is None:
            weights.skip("indexer")  # --hf-overrides may leave stored ones unused
        ranks = weights.mesh.tp
        self.ranks = ranks if ranks.size * len(self.latents.w_k) in MLA_HEADS else Group()

    def attend(self, x: Tensor, queries: Queries, rope: Rotation, batch: Batch) -> Tensor:
        if Share not in batch.memo:
            batch.memo[Share] = Share.of(batch, self.ranks)
        share, caches = batch.memo[Share], self.latents.pages
        if self.indexer is not None:
            batch.chosen = self.indexer(x, queries.compressed, rope, batch, share)
        assert batch.chosen is not None
        q, q_rope = share.by_query(queries.latent, queries.rope)
        attended = kernels.sparse_attention(q, q_rope, *caches, batch.chosen, scale=self.scale, **share.where)
        return share.by_head(attended, len(x))


def use_int8_caches(networks: Iterable[Layer], parts: Collection[str]) -> None:
    """Before loading: cache their "latents", their indexers' "keys", or both, as int8."""
    for layer in [layer for network in networks for layer in network.find(SparseAttention).values()]:
        if "latents" in parts:
            layer.latents = Int8Latents(layer.prolog.config)
        if "keys" in parts and layer.indexer:
            layer.indexer = Int8Indexer(layer.prolog.config, interleaved=layer.indexer.interleaved)
