from ascend_zoo.models.qwen.model import Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM

__all__ = ["Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"]
