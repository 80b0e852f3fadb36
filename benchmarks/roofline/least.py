"""The least that a device must read in a decode step: each weight used and each cache row needed, once.

It is worked out from config.json and the papers' formulas, and imports nothing of the package.
A weight that the layout repeats on each device counts on each. Norms, scales, biases and activations
count as nothing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace

Parts = Iterator[tuple[str, float]]  # a name as in checkpoints, and how many of its values this device reads


@dataclass
class Least:
    config: SimpleNamespace
    requests: int  # of each replica
    context: int
    tp: int = 1
    dp: int = 1
    drafts: int = 0  # by the MTP layer, which is read again for each
    is_int8: Callable[[str], bool] = lambda name: False

    def bytes(self) -> float:
        return sum(values * (1 if self.is_int8(name) else 2) for name, values in self.step())

    def step(self) -> Parts:
        c, tokens = self.config, self.requests * (1 + self.drafts)
        head = c.vocab_size * c.hidden_size / max(self.tp, min(self.tp * self.dp, 8))  # split over a node
        yield "lm_head", head * (1 + self.drafts)
        for number in range(c.num_hidden_layers):
            yield from self.block(number, tokens)
        for depth in range(self.drafts):
            yield "eh_proj", 2 * c.hidden_size**2
            yield from self.block(c.num_hidden_layers, self.requests if depth else tokens)

    def block(self, number: int, tokens: int) -> Parts:
        c, interval = self.config, getattr(self.config, "full_attention_interval", 1)
        if hasattr(c, "kv_lora_rank"):
            mixer = self.latent_attention()
        elif (number + 1) % interval and number < c.num_hidden_layers:
            mixer = self.delta_rule(tokens)
        else:
            mixer = self.grouped_attention(gated=interval > 1)
        for name, values in (*mixer, *self.feed_forward(number, tokens)):
            yield f"model.layers.{number}.{name}", values

    def grouped_attention(self, gated: bool) -> Parts:
        c = self.config
        size = getattr(c, "head_dim", c.hidden_size // c.num_attention_heads)
        queries, keys = size * c.num_attention_heads / self.tp, size * max(c.num_key_value_heads / self.tp, 1)
        yield "self_attn.q_proj", c.hidden_size * (queries * (1 + gated) + 2 * keys)
        yield "self_attn.o_proj", c.hidden_size * queries
        yield "cache", self.requests * self.context * 2 * keys

    def latent_attention(self) -> Parts:
        c = self.config
        heads, latent = c.num_attention_heads / self.tp, c.kv_lora_rank + c.qk_rope_head_dim
        yield "self_attn.q_a_proj", c.hidden_size * (latent + (c.q_lora_rank or 0))
        yield (
            "self_attn.q_b_proj",
            (c.q_lora_rank or c.hidden_size) * heads * (c.qk_nope_head_dim + c.qk_rope_head_dim),
        )
        yield "self_attn.kv_b_proj", c.kv_lora_rank * heads * (c.qk_nope_head_dim + c.v_head_dim)
        yield "self_attn.o_proj", c.hidden_size * heads * c.v_head_dim
        if not hasattr(c, "index_topk"):
            yield "cache", self.requests * self.context * latent
            return
        yield "self_attn.indexer.wq_b", c.q_lora_rank * c.index_n_heads * c.index_head_dim
        yield "self_attn.indexer.wk", c.hidden_size * (c.index_head_dim + c.index_n_heads)
        requests = math.ceil(self.requests / self.tp)  # one rank can attend for a whole request
        chosen = requests * min(self.context, c.index_topk)
        yield "keys", requests * self.context * c.index_head_dim
        yield "latents", chosen * c.kv_lora_rank
        yield "cache", chosen * c.qk_rope_head_dim

    def delta_rule(self, tokens: int) -> Parts:
        c = self.config
        keys = c.linear_num_key_heads * c.linear_key_head_dim / self.tp
        values = c.linear_num_value_heads * c.linear_value_head_dim / self.tp
        yield "linear_attn.in_proj_qkvz", c.hidden_size * 2 * (keys + values)
        yield "linear_attn.out_proj", c.hidden_size * values
        # Unlike a cache's rows, a state changes whole: each token's must be written too.
        yield "state", (self.requests + tokens) * values * c.linear_key_head_dim

    def feed_forward(self, number: int, tokens: int) -> Parts:
        c = self.config
        experts = getattr(c, "n_routed_experts", 0) or getattr(c, "num_experts", 0)
        if not experts or number < getattr(c, "first_k_dense_replace", 0):
            yield "mlp.up_proj", 3 * c.hidden_size * c.intermediate_size / self.tp
            return
        shared = getattr(c, "shared_expert_intermediate_size", 0)
        shared += getattr(c, "n_shared_experts", 0) * c.moe_intermediate_size
        used = experts * (1 - (1 - c.num_experts_per_tok / experts) ** (tokens * self.dp))
        yield "mlp.gate", c.hidden_size * experts
        yield "mlp.shared.up_proj", 3 * c.hidden_size * shared / self.tp
        yield (
            "mlp.experts.0.up_proj",
            3 * c.hidden_size * c.moe_intermediate_size * used / min(self.tp * self.dp, experts),
        )
