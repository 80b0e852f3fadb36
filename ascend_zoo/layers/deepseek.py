"""What DeepSeek V2, V3 and V3.2 share beside MLA: their feed-forward layers and their outline."""

from typing import Any, ClassVar

from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.decoder import Block, CausalLM, Decoder
from ascend_zoo.layers.mlp import MLP
from ascend_zoo.layers.moe import MoE, Router
from ascend_zoo.layers.mtp import DeepseekMTP
from ascend_zoo.layers.rope import Rope


class DeepseekLM(CausalLM):
    """A few dense layers, then routed experts beside shared ones. A family supplies the attention."""

    fixed: ClassVar[dict[str, object]] = {
        "attention_bias": False,
        "llama_4_scaling": None,
        "mlp_bias": False,
        "partial_rotary_factor": 1,
        "rswa_window": None,
        "moe_layer_freq": 1,
        "rope_interleave": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }

    def attention(self, config: Any, number: int) -> Layer:
        raise NotImplementedError

    def router(self, config: Any) -> Router:
        return Router(
            config.hidden_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            scoring="sigmoid",
            normalize=config.norm_topk_prob,
            groups=config.n_group,
            keep_groups=config.topk_group,
            scale=config.routed_scaling_factor,
        )

    def is_dense(self, config: Any, number: int) -> bool:
        kinds = getattr(config, "mlp_layer_types", None) or []
        return kinds[number] == "dense" if number < len(kinds) else number < config.first_k_dense_replace

    def block(self, config: Any, number: int) -> Block:
        mlp: Layer
        if self.is_dense(config, number):
            mlp = MLP(config.hidden_size, config.intermediate_size)
        else:
            width = config.moe_intermediate_size
            mlp = MoE(self.router(config), width, shared_width=width * (config.n_shared_experts or 0))
        return Block(config, self.attention(config, number), mlp)

    def decoder(self, config: Any) -> Decoder:
        blocks = [self.block(config, number) for number in range(config.num_hidden_layers)]
        return Decoder(config, Rope(config.qk_rope_head_dim, config.rope_parameters), blocks)

    def mtp(self) -> DeepseekMTP | None:
        if not self.draft_modules():
            return None
        return DeepseekMTP(self, self.block(self.config, self.config.num_hidden_layers))
