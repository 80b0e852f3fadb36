"""GLM-5: DeepSeek V3.2's layout, but the indexer rotates adjacent pairs and layers may share its choice."""

from typing import ClassVar

from transformers import GlmMoeDsaConfig

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.layers.deepseek import DeepseekLM
from ascend_zoo.layers.sparse import Indexer, SparseAttention


class GlmMoeDsaForCausalLM(DeepseekLM):
    config_class = GlmMoeDsaConfig
    fixed: ClassVar[dict[str, object]] = DeepseekLM.fixed | {"indexer_rope_interleave": True}

    def attention(self, config: GlmMoeDsaConfig, number: int) -> SparseAttention:
        # The MTP layer comes after the listed ones, and has an indexer of its own.
        shares = number < config.num_hidden_layers and config.indexer_types[number] == "shared"
        if shares and number == 0:
            raise CheckpointError(
                "indexer_types in config.json must start with 'full': layer 0 has none to share"
            )
        return SparseAttention(config, None if shares else Indexer(config, interleaved=True))
