"""DeepSeek V2 and V3, and Kimi K2, which is V3 with one routing group. They differ only in their routers."""

from typing import Any, ClassVar

from transformers import DeepseekV2Config, DeepseekV3Config

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.layers import Router
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.decoder import Block, CausalLM, Decoder
from ascend_zoo.layers.mlp import MLP
from ascend_zoo.layers.moe.routing import MoE, Router
from ascend_zoo.layers.rope import Rope
from ascend_zoo.models.deepseek_v2.attention import DenseAttention
from ascend_zoo.models.deepseek_v2.mtp import DeepseekMTP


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


class DeepseekV3ForCausalLM(DeepseekLM):
    config_class: ClassVar[Any] = DeepseekV3Config
    fixed: ClassVar[dict[str, object]] = DeepseekLM.fixed | {"qk_nope_head_dim": 128, "v_head_dim": 128}

    def attention(self, config: Any, number: int) -> DenseAttention:
        return DenseAttention(config)


class DeepseekV2ForCausalLM(DeepseekV3ForCausalLM):
    config_class: ClassVar[Any] = DeepseekV2Config
    # No published V2 normalises its experts' weights, and implementations disagree on what that would mean.
    fixed: ClassVar[dict[str, object]] = {
        key: value for key, value in DeepseekV3ForCausalLM.fixed.items() if key != "topk_method"
    } | {"scoring_func": "softmax", "norm_topk_prob": False}

    def router(self, config: Any) -> Router:
        rules = {"greedy": (1, 1), "group_limited_greedy": (config.n_group, config.topk_group)}
        if config.topk_method not in rules:
            raise CheckpointError(
                f"config.json has topk_method = {config.topk_method!r}; V2 takes {' or '.join(rules)}"
            )
        groups, keep_groups = rules[config.topk_method]
        return Router(
            config.hidden_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            scoring="softmax",
            normalize=False,
            groups=groups,
            keep_groups=keep_groups,
            scale=config.routed_scaling_factor,
        )
