"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward layer."""

from transformers import LlamaConfig

from ascend_zoo.layers import MLP, Block, CausalLM, Decoder, GroupedAttention, Rope


class LlamaForCausalLM(CausalLM):
    config_class = LlamaConfig

    def decoder(self, config: LlamaConfig) -> Decoder:
        def block() -> Block:
            bias = config.attention_bias
            attention = GroupedAttention(config, config.head_dim, qkv_bias=bias, o_bias=bias)
            mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
            return Block(config, attention, mlp)

        blocks = [block() for _ in range(config.num_hidden_layers)]
        return Decoder(config, Rope(config.head_dim, config.rope_parameters), blocks)
