from ascend_zoo.models.deepseek_v3_2.model import DeepseekV32ForCausalLM

__all__ = ["DeepseekV32ForCausalLM"]
