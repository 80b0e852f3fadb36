"""DeepSeek V3.2: V3 with DeepSeek Sparse Attention, in which a token reads only index_topk earlier ones.

A small lightning indexer scores every earlier token, and latent attention then runs over the best of them.
"""

from typing import Any, ClassVar

from torch import Tensor
from transformers import DeepseekV32Config

from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.layers import Batch, Layer, LayerNorm, Linear, Rotation
from ascend_zoo.layers.attention.sparse import IndexerCache, Int8IndexerCache, QueryShard
from ascend_zoo.models.deepseek_v2.mla import LatentAttention, Queries
from ascend_zoo.models.deepseek_v2.model import DeepseekV3ForCausalLM


class LightningIndexer(Layer):
    """Token t keeps the index_topk positions s ≤ t with the highest I[t, s] = Σₕ w[t, h]·relu(q[t, h]·k[s]).

    The paper's positive factors on that sum change no ranking, so they are left out.
    """

    def __init__(self, config: Any, *, interleaved: bool) -> None:
        super().__init__()
        self.num_heads, self.head_dim = config.index_n_heads, config.index_head_dim
        self.index_topk, self.interleaved = config.index_topk, interleaved
        self.wq_b = Linear(config.q_lora_rank, self.num_heads * self.head_dim)
        self.wk_weights = Linear(config.hidden_size, {"wk": self.head_dim, "weights_proj": self.num_heads})
        self.k_norm = LayerNorm(self.head_dim, 1e-6)

    def load(self, weights: Weights) -> None:
        self.k_cache = (Int8IndexerCache if "keys" in weights.int8_caches else IndexerCache)(self.head_dim)
        super().load(weights)

    def forward(self, x: Tensor, q_latent: Tensor, rope: Rotation, batch: Batch, shard: QueryShard) -> Tensor:
        q = self.wq_b(q_latent).unflatten(-1, (self.num_heads, self.head_dim))
        k, w = self.wk_weights.parts(x)
        q, k = rope(q, self.k_norm(k)[:, None], interleaved=self.interleaved)
        self.k_cache.write(k[:, 0], batch)
        return self.k_cache.topk(q, w, self.index_topk, shard)


class DeepseekV32Attention(LatentAttention):
    """A layer without an indexer attends to the positions that the last indexer before it chose."""

    def __init__(self, config: Any, indexer: LightningIndexer | None) -> None:
        super().__init__(config)
        self.indexer, self.follows_earlier_layer = indexer, indexer is None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.ranks = weights.mesh.tp
        if self.indexer is None:
            weights.skip("indexer")  # --hf-overrides may leave a stored one unused

    def attend(self, x: Tensor, queries: Queries, rope: Rotation, batch: Batch) -> Tensor:
        shard = QueryShard.of(batch, self.ranks, heads=queries.latent.shape[1])
        if self.indexer is not None:
            batch.scratch["topk_indices"] = self.indexer(x, queries.compressed, rope, batch, shard)
        topk_indices = batch.scratch["topk_indices"]
        return shard.attend(queries.latent, queries.rope, self.latents, topk_indices, self.scale)


class DeepseekV32ForCausalLM(DeepseekV3ForCausalLM):
    config_class: ClassVar[Any] = DeepseekV32Config
    # MLA rotates adjacent channels, but the indexer pairs channel i with i + 32, unless config.json sets it.
    indexer_rope_interleave = False

    def attention(self, config: Any, number: int) -> DeepseekV32Attention:
        interleaved = getattr(config, "indexer_rope_interleave", self.indexer_rope_interleave)
        indexer = LightningIndexer(config, interleaved=interleaved) if has_indexer(config, number) else None
        return DeepseekV32Attention(config, indexer)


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
