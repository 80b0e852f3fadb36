"""Qwen: Llama's outline. Qwen2 adds q, k and v biases, Qwen3 per-head norms, Qwen3-MoE routed experts."""

from typing import Any, ClassVar

from transformers import Qwen2Config, Qwen3Config, Qwen3MoeConfig

from ascend_zoo.layers import (
    MLP,
    Block,
    CausalLM,
    Decoder,
    GroupedAttention,
    Layer,
    MoE,
    NormedAttention,
    Rope,
    Router,
)


class Qwen2ForCausalLM(CausalLM):
    config_class: ClassVar[Any] = Qwen2Config
    fixed: ClassVar[dict[str, object]] = {
        "use_sliding_window": False,
        "dual_chunk_attention_config": None,
        "partial_rotary_factor": 1,
        "qk_norm": False,
    }

    def attention(self, config: Any, size: int) -> Layer:
        return GroupedAttention(config, size, qkv_bias=True, o_bias=False)  # fixed, and not in config.json

    def mlp(self, config: Any, number: int) -> Layer:
        return MLP(config.hidden_size, config.intermediate_size)

    def decoder(self, config: Any) -> Decoder:
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        numbers = range(config.num_hidden_layers)
        blocks = [Block(config, self.attention(config, size), self.mlp(config, number)) for number in numbers]
        return Decoder(config, Rope(size, config.rope_parameters), blocks)


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    config_class: ClassVar[Any] = Qwen3Config
    fixed: ClassVar[dict[str, object]] = Qwen2ForCausalLM.fixed | {"qk_norm": True}

    def attention(self, config: Any, size: int) -> Layer:
        return NormedAttention(config, size)


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    config_class: ClassVar[Any] = Qwen3MoeConfig
    fixed: ClassVar[dict[str, object]] = Qwen3ForCausalLM.fixed | {"shared_expert_intermediate_size": 0}

    def mlp(self, config: Any, number: int) -> Layer:
        if number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step:
            return super().mlp(config, number)
        experts, k = config.num_experts, config.num_experts_per_tok
        router = Router(config.hidden_size, experts, k, scoring="softmax", normalize=config.norm_topk_prob)
        return MoE(router, config.moe_intermediate_size)
