"""SmolLM3: Llama's outline, but some layers do not rotate, and so see no positions."""

from typing import ClassVar

from torch import Tensor
from transformers import SmolLM3Config

from ascend_zoo.layers import (
    MLP,
    Activation,
    Batch,
    Block,
    CausalLM,
    Decoder,
    GroupedAttention,
    Rope,
    Rotation,
)


class UnrotatedAttention(GroupedAttention):
    def forward(self, x: Activation, rope: Rotation, batch: Batch) -> Tensor:
        return self.o_proj(self.attend(*self.qkv.heads(x), batch))


class SmolLM3ForCausalLM(CausalLM):
    config_class = SmolLM3Config
    fixed: ClassVar[dict[str, object]] = {"use_sliding_window": False}

    def decoder(self, config: SmolLM3Config) -> Decoder:
        size, bias = config.hidden_size // config.num_attention_heads, config.attention_bias

        def block(rotates: int) -> Block:
            kind = GroupedAttention if rotates else UnrotatedAttention
            mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
            return Block(config, kind(config, size, qkv_bias=bias, o_bias=bias), mlp)

        flags = config.no_rope_layers[: config.num_hidden_layers]  # despite the name, 1 means that it rotates
        return Decoder(config, Rope(size, config.rope_parameters), map(block, flags))
