"""GLM-5: DeepSeek V3.2's layout, but the indexer rotates adjacent pairs."""

from transformers import GlmMoeDsaConfig

from ascend_zoo.layers.attention.sparse import Indexer, SparseAttention, has_indexer
from ascend_zoo.models.deepseek_v2.model import DeepseekLM


class GlmMoeDsaForCausalLM(DeepseekLM):
    config_class = GlmMoeDsaConfig

    def attention(self, config: GlmMoeDsaConfig, number: int) -> SparseAttention:
        indexer = Indexer(config, interleaved=getattr(config, "indexer_rope_interleave", True))
        return SparseAttention(config, indexer if has_indexer(config, number) else None)
