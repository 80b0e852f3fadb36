"""DeepSeek V3.2: V3, with each token attending only to the positions that a lightning indexer picks.

The maths is in three shared files, since other families use it too: models/deepseek_v2/mla.py (latent attention),
layers/attention/sparse.py (the indexer) and models/deepseek_v2/model.py (grouped routing and shared experts).
"""

from transformers import DeepseekV32Config

from ascend_zoo.layers.attention.sparse import Indexer, SparseAttention, has_indexer
from ascend_zoo.models.deepseek_v2.model import DeepseekLM


class DeepseekV32ForCausalLM(DeepseekLM):
    config_class = DeepseekV32Config

    def attention(self, config: DeepseekV32Config, number: int) -> SparseAttention:
        # MLA rotates pairs (2i, 2i + 1) but the indexer (i, i + 32). Only prompts past index_topk show it.
        indexer = Indexer(config, interleaved=getattr(config, "indexer_rope_interleave", False))
        return SparseAttention(config, indexer if has_indexer(config, number) else None)
