"""GLM-5: DeepSeek V3.2 with wider heads, and an indexer that rotates adjacent channels."""

from transformers import GlmMoeDsaConfig

from ascend_zoo.models.deepseek_v3_2.model import DeepseekV32ForCausalLM


class GlmMoeDsaForCausalLM(DeepseekV32ForCausalLM):
    config_class = GlmMoeDsaConfig
    indexer_rope_interleave = True
