from ascend_zoo.models.qwen3_next.model import Qwen3NextForCausalLM, Qwen3NextMTP

__all__ = ["Qwen3NextForCausalLM", "Qwen3NextMTP"]
