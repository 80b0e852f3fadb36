"""DeepSeek sparse attention: a light indexer picks the keys that latent attention then reads."""

from typing import Any

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.cache import PagedCache
from ascend_zoo.layers.linear import Linear
from ascend_zoo.layers.mla import LatentAttention, Queries
from ascend_zoo.layers.norm import LayerNorm
from ascend_zoo.layers.rope import Rotation


class Indexer(Layer):
    """Token t attends to the `index_topk` positions s ≤ t with the highest Σₕ w[t,h]·relu(q[t,h]·k[s]).

    The paper's positive factors on that sum change no ranking, so they are left out.
    Every rank holds all of it, since all must choose the same positions.
    """

    def __init__(self, config: Any, *, interleaved: bool) -> None:
        super().__init__()
        self.heads, size = config.index_n_heads, config.index_head_dim
        self.count, self.interleaved = config.index_topk, interleaved
        self.wq_b = Linear(config.q_lora_rank, self.heads * size)
        self.wk_weights = Linear(config.hidden_size, {"wk": size, "weights_proj": self.heads})
        self.k_norm = LayerNorm(size, 1e-6)
        self.keys = PagedCache(1, size)

    def forward(self, x: Tensor, compressed_query: Tensor, rope: Rotation, batch: Batch) -> Tensor:
        """Positions [T, 1, index_topk], padded with -1."""
        q = self.wq_b(compressed_query).unflatten(-1, (self.heads, -1))
        k, w = self.wk_weights.parts(x)
        q, k = rope(q, self.k_norm(k)[:, None], interleaved=self.interleaved)
        kernels.write_rows(self.keys.pages, k[:, 0], batch.slots)
        return kernels.select_positions(
            q,
            self.keys.pages,
            w,
            block_table=batch.block_table,
            query_ends=batch.query_ends,
            kv_lengths=batch.kv_lengths,
            count=self.count,
        )


class SparseAttention(LatentAttention):
    """A layer without an indexer reads the positions that an earlier layer's chose."""

    def __init__(self, config: Any, indexer: Indexer | None) -> None:
        super().__init__(config)
        self.indexer, self.follows_earlier_layer = indexer, indexer is None

    def attend(self, x: Tensor, queries: Queries, rope: Rotation, batch: Batch) -> Tensor:
        if self.indexer is not None:
            batch.chosen = self.indexer(x, queries.compressed, rope, batch)
        assert batch.chosen is not None
        return kernels.sparse_attention(
            queries.latent,
            queries.rope,
            self.latents.content.pages,
            self.latents.rotary.pages,
            batch.chosen,
            block_table=batch.block_table,
            query_ends=batch.query_ends,
            kv_lengths=batch.kv_lengths,
            scale=self.scale,
        )
