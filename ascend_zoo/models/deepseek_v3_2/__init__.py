from ascend_zoo.layers.mtp import DeepseekMTP
from ascend_zoo.models.deepseek_v3_2.model import DeepseekV32ForCausalLM

__all__ = ["DeepseekMTP", "DeepseekV32ForCausalLM"]
