"""DeepSeek V2 and V3, and Kimi K2, which is V3 with one routing group. They differ only in their routers."""

from typing import Any, ClassVar

from transformers import DeepseekV2Config, DeepseekV3Config

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.layers import Router
from ascend_zoo.layers.deepseek import DeepseekLM
from ascend_zoo.models.deepseek_v2.attention import DenseAttention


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
