from ascend_zoo.models.llama.model import LlamaForCausalLM

__all__ = ["LlamaForCausalLM"]
