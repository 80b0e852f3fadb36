"""Qwen3-Next: three Gated DeltaNet layers to each gated attention layer, all followed by sparse experts."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3NextConfig

from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers import (
    MLP,
    Activation,
    AddRMSNorm,
    Batch,
    Block,
    CausalLM,
    ColumnLinear,
    Decoder,
    Draft,
    Heads,
    Layer,
    Layers,
    Linear,
    MoE,
    PagedAttention,
    RMSNorm,
    Rope,
    Rotation,
    Router,
    RowLinear,
)
from ascend_zoo.layers.attention.recurrent import GatedDeltaRule


class CentredNorm(RMSNorm):
    """Zero-centred RMSNorm: norm(x) * (1 + weight). 1 + weight is float32, as bfloat16 would round it."""

    def load(self, weights: Weights) -> None:
        self.weight = weights.put(1 + weights.read("weight", self.size).float())
        self.bias = weights.load("bias", self.size) if weights.adds("bias") else None


class AddCentredNorm(CentredNorm, AddRMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Adds and norms separately, because the fused operators take no float32 weight."""
        stream = x if residual is None else x + residual
        return super().forward(stream), stream


class GatedDeltaNet(Layer):
    inline = ("delta_rule",)

    def __init__(self, config: Qwen3NextConfig) -> None:
        super().__init__()
        heads, size, hidden = config.linear_num_key_heads, config.linear_value_head_dim, config.hidden_size
        ratio = config.linear_num_value_heads // heads
        key_size, conv_width = config.linear_key_head_dim, config.linear_conv_kernel_dim
        self.delta_rule = GatedDeltaRule(heads, ratio, key_size, size, conv_width)
        self.widths = [sum(self.delta_rule.parts), ratio * size]  # for each key head: q ‖ k ‖ v, then z
        self.in_proj_qkvz = ColumnLinear(hidden, heads * sum(self.widths), unit=sum(self.widths))
        self.in_proj_ba = ColumnLinear(hidden, heads * 2 * ratio, unit=2 * ratio)
        self.norm = RMSNorm(size, config.rms_norm_eps)  # the one norm that is not centred
        self.out_proj = RowLinear(heads * ratio * size, hidden, heads=Heads(heads, heads))

    def load(self, weights: Weights) -> None:
        super().load(weights.parent / "linear_attn")

    def forward(self, x: Activation, rope: Rotation, batch: Batch) -> Tensor:
        qkv, z = self.in_proj_qkvz.heads(x)[0].split(self.widths, -1)
        b, a = self.in_proj_ba.heads(x)[0].chunk(2, -1)
        o = self.delta_rule(qkv, b, a, batch)
        return self.out_proj(self.norm(o).flatten(1) * F.silu(z).flatten(1))


class GatedAttention(Layer):
    def __init__(self, config: Qwen3NextConfig) -> None:
        super().__init__()
        size, hidden = config.head_dim, config.hidden_size
        q, kv = config.num_attention_heads * size, config.num_key_value_heads * size
        heads = Heads(config.num_attention_heads, config.num_key_value_heads)
        parts = {"q_proj": 2 * q, "k_proj": kv, "v_proj": kv}
        self.qkv = ColumnLinear(hidden, parts, unit=size, grouped=heads)
        self.q_norm = CentredNorm(size, config.rms_norm_eps)
        self.k_norm = CentredNorm(size, config.rms_norm_eps)
        self.attend = PagedAttention(config.num_key_value_heads, size)
        self.o_proj = RowLinear(q, hidden, heads=heads)

    def forward(self, x: Activation, rope: Rotation, batch: Batch) -> Tensor:
        q, k, v = self.qkv.heads(x)
        q, gate = q[:, 0::2], q[:, 1::2]  # each head's query is followed by its gate
        attended = self.attend(*rope(self.q_norm(q), self.k_norm(k)), v, batch)
        return self.o_proj(attended * gate.sigmoid().flatten(1))


class GatedMoE(MoE):
    def __init__(self, config: Qwen3NextConfig) -> None:
        hidden, k = config.hidden_size, config.num_experts_per_tok
        router = Router(hidden, config.num_experts, k, scoring="softmax", normalize=config.norm_topk_prob)
        super().__init__(router, config.moe_intermediate_size)
        self.shared_expert = MLP(hidden, config.shared_expert_intermediate_size, reduce=False)
        self.shared_expert_gate = Linear(hidden, 1)

    def shared(self, x: Tensor) -> Tensor:
        return self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()


class Qwen3NextMTP(Draft):
    """One gated attention block serves every draft pass. The embedding and the head are the target's."""

    def __init__(self, target: CausalLM) -> None:
        super().__init__()
        config = target.config
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.embed, self.head = target.model.embed_tokens.forward, target.compute_logits
        self.rope = target.model.rope.forward
        self.pre_fc_norm_embedding = CentredNorm(hidden, eps)
        self.pre_fc_norm_hidden = CentredNorm(hidden, eps)
        self.fc = Linear(2 * hidden, hidden)
        self.layers = Layers([Block(config, GatedAttention(config), GatedMoE(config), AddCentredNorm)])
        self.norm = AddCentredNorm(hidden, eps)

    def load(self, weights: Weights) -> None:
        super().load(weights / "mtp")

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x = torch.cat([self.pre_fc_norm_embedding(self.embed(tokens)), self.pre_fc_norm_hidden(states)], -1)
        (block,) = self.layers
        hidden, _ = self.norm(*block(self.fc(x), None, self.rope(positions), batch))
        return hidden, hidden


class Qwen3NextForCausalLM(CausalLM):
    config_class = Qwen3NextConfig
    fixed: ClassVar[dict[str, object]] = {
        "attention_bias": False,
        "attn_output_gate": True,
        "decoder_sparse_step": 1,
        "layer_scale": False,
        "qkv_bias": False,
        "mlp_only_layers": [],
    }

    def decoder(self, config: Qwen3NextConfig) -> Decoder:
        mixers = {"linear_attention": GatedDeltaNet, "full_attention": GatedAttention}
        attentions = (mixers[kind](config) for kind in config.layer_types)
        blocks = [Block(config, attention, GatedMoE(config), AddCentredNorm) for attention in attentions]
        rotary = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
        return Decoder(config, Rope(rotary, config.rope_parameters), blocks, AddCentredNorm)

    def draft_modules(self) -> list[str]:
        return ["mtp"]  # config.json does not mention it

    def mtp(self) -> Qwen3NextMTP:
        return Qwen3NextMTP(self)
