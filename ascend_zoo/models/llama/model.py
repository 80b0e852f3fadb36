"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward layer."""

from typing import ClassVar

from transformers import LlamaConfig

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.layers import MLP, Block, CausalLM, Decoder, GroupedAttention, Layer, Rope


class LlamaForCausalLM(CausalLM):
    config_class = LlamaConfig
    fixed: ClassVar[dict[str, object]] = {"logit_scale": 1, "partial_rotary_factor": 1}

    def attention(self, config: LlamaConfig) -> Layer:
        # vLLM also reads `bias` and `qkv_bias`, for models that were converted to Llama's layout.
        o_bias = config.attention_bias or getattr(config, "bias", False)
        qkv_bias = getattr(config, "qkv_bias", o_bias)
        return GroupedAttention(config, config.head_dim, qkv_bias=qkv_bias, o_bias=o_bias)

    def mlp(self, config: LlamaConfig) -> Layer:
        return MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)

    def decoder(self, config: LlamaConfig) -> Decoder:
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            raise CheckpointError("config.json has sliding windows in layer_types, which are not supported")
        depth = config.num_hidden_layers
        blocks = [Block(config, self.attention(config), self.mlp(config)) for _ in range(depth)]
        return Decoder(config, Rope(config.head_dim, config.rope_parameters), blocks)
