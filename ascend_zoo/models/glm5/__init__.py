from ascend_zoo.models.glm5.model import GlmMoeDsaForCausalLM

__all__ = ["GlmMoeDsaForCausalLM"]
