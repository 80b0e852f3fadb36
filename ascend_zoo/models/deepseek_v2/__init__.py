from ascend_zoo.models.deepseek_v2.model import DeepseekV2ForCausalLM, DeepseekV3ForCausalLM

__all__ = ["DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM"]
