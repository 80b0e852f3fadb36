from ascend_zoo.models.llama.eagle3 import Eagle3
from ascend_zoo.models.llama.model import LlamaForCausalLM

__all__ = ["Eagle3", "LlamaForCausalLM"]
