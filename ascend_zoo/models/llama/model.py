"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward layer."""

from torch import Tensor
from transformers import LlamaConfig

from ascend_zoo.layers import (
    MLP,
    Activation,
    Batch,
    Block,
    CausalLM,
    ColumnLinear,
    Decoder,
    Layer,
    PagedAttention,
    Rope,
    Rotation,
    RowLinear,
)


class Attention(Layer):
    readers = ("qkv",)

    def __init__(self, config: LlamaConfig, inputs: int) -> None:
        super().__init__()
        size, bias = config.head_dim, config.attention_bias
        q, kv = config.num_attention_heads * size, config.num_key_value_heads * size
        self.qkv = ColumnLinear(inputs, {"q_proj": q, "k_proj": kv, "v_proj": kv}, unit=size, bias=bias)
        self.attend = PagedAttention(config.num_key_value_heads, size)
        self.o_proj = RowLinear(q, config.hidden_size, bias=bias)

    def forward(self, x: Activation, rope: Rotation, batch: Batch) -> Tensor:
        q, k, v = self.qkv.heads(x)
        return self.o_proj(self.attend(*rope(q, k), v, batch))


class LlamaForCausalLM(CausalLM):
    config_class = LlamaConfig

    def decoder(self, config: LlamaConfig) -> Decoder:
        def block() -> Block:
            mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
            return Block(config, Attention(config, config.hidden_size), mlp)

        blocks = [block() for _ in range(config.num_hidden_layers)]
        return Decoder(config, Rope(config.head_dim, config.rope_parameters), blocks)
