"""EAGLE3: one Llama layer that drafts from the residual stream of three of the target's layers.

g = fc(aux hidden states)               in later draft passes, the previous o instead
a = g + attention(input_layernorm(embed(token)) ‖ hidden_norm(g))
o = a + mlp(post_attention_layernorm(a));   logits = lm_head(norm(o))
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.layers import (
    MLP,
    AddRMSNorm,
    Batch,
    CausalLM,
    Draft,
    GroupedAttention,
    Layer,
    Linear,
    RMSNorm,
    Rope,
    Rotation,
    Vocabulary,
)
from ascend_zoo.layers.decoder import require_settings
from ascend_zoo.quantization.rotation import Unrotate

FIXED = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "use_aux_hidden_state": True,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
    "use_sliding_window": False,
}
AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Merge a SafeAILab, SpecForge or speculators config into one flat dict, without null values."""
    nested, layer = dict(config.get("eagle_config") or {}), config.get("transformer_layer_config")
    if nested.get(AUX_LAYERS):  # SpecForge means the listed layers' outputs, and the others their inputs
        nested[AUX_LAYERS] = [number + 1 for number in nested[AUX_LAYERS]]
    parts = [{"norm_before_residual": bool(layer)}, nested, config, layer or {}]
    return deepcopy({key: value for part in parts for key, value in part.items() if value is not None})


def choose_aux_layers(settings: dict[str, Any], target: Any) -> tuple[int, ...]:
    """Check that the draft fits the target, and return the target's layers that it reads."""
    for key, own in (("hidden_size",) * 2, ("target_hidden_size", "hidden_size"), ("vocab_size",) * 2):
        if settings.get(key, wanted := getattr(target, own)) != wanted:
            raise CheckpointError(
                f"The EAGLE3 draft has {key} = {settings[key]} but the model has {own} = {wanted}; "
                "use a draft that was trained for this model"
            )
    depth = target.num_hidden_layers
    aux_layers = tuple(settings.get(AUX_LAYERS) or (2, depth // 2, depth - 3))
    if not all(0 <= layer < depth for layer in aux_layers):
        raise CheckpointError(
            f"The EAGLE3 draft reads layers {list(aux_layers)} but the model has {depth}; "
            f"use a draft that was trained for this model, or set {AUX_LAYERS} in its config.json"
        )
    return aux_layers


class Midlayer(Layer):
    def __init__(self, config: LlamaConfig, norm_before_residual: bool) -> None:
        super().__init__()
        hidden, head_dim = config.hidden_size, config.head_dim
        eps, bias = config.rms_norm_eps, config.attention_bias
        self.norm_before_residual = norm_before_residual
        self.input_layernorm, self.hidden_norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn = GroupedAttention(config, head_dim, qkv_bias=bias, o_bias=bias, inputs=2 * hidden)
        self.post_attention_layernorm = AddRMSNorm(hidden, eps)
        self.mlp = MLP(hidden, config.intermediate_size, bias=config.mlp_bias)

    def forward(self, embeds: Tensor, states: Tensor, rope: Rotation, batch: Batch) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(states)
        attended = self.self_attn(torch.cat([self.input_layernorm(embeds), normed], -1), rope, batch)
        x, residual = self.post_attention_layernorm(attended, normed if self.norm_before_residual else states)
        return self.mlp(x), residual


class Eagle3(Draft):
    """`config` is the draft's own config.json. Load it from its own folder, after the target."""

    def __init__(self, config: dict[str, Any], target: CausalLM) -> None:
        super().__init__()
        settings = flatten(config)
        require_settings(settings, FIXED, "The EAGLE3 draft's config.json")
        self.aux_hidden_state_layers = choose_aux_layers(settings, target.config)
        self.borrowed = (target,)  # in a tuple, so that the target is not registered as a submodule
        own = LlamaConfig.from_dict(settings)
        self.fc = Linear(len(self.aux_hidden_state_layers) * own.hidden_size, own.hidden_size)
        self.rope = Rope(own.head_dim, own.rope_parameters)
        self.midlayer = Midlayer(own, settings["norm_before_residual"])
        self.norm = AddRMSNorm(own.hidden_size, own.rms_norm_eps)
        self.lm_head = Vocabulary(settings.get("draft_vocab_size", own.vocab_size), own.hidden_size)
        self.head = self.lm_head.logits  # its column i is the target's token `target_ids[i]`

    def load(self, weights: Weights) -> None:
        (target,) = self.borrowed
        self.unrotate = Unrotate(target.format, weights, target.config.hidden_size)
        for name in ("fc", "rope", "norm", "lm_head"):
            getattr(self, name).load(weights / name)
        numbered = weights.holds("layers.0.hidden_norm.weight", guess=False)
        self.midlayer.load(weights / ("layers.0" if numbered else "midlayer"))

        table = target.model.embed_tokens
        self.embed_tokens = table.stored_copy(weights / "embed_tokens", usually_stored=False)
        self.embed = self.embed_tokens.forward if self.embed_tokens else lambda ids: self.unrotate(table(ids))
        ids = torch.arange(self.lm_head.tokens)
        if len(ids) != table.tokens or weights.holds("d2t", guess=False):
            offsets = weights.read("d2t", len(ids), types=("I64", "I32"))
            ids = ids.to(offsets.device) + offsets
        if not (ids.is_meta or 0 <= ids.min() <= ids.max() < table.tokens):
            raise CheckpointError("The EAGLE3 draft's d2t points outside the vocabulary; download it again")
        self.target_ids = weights.put(ids)
        weights.skip("t2d")

    def adapt(self, features: Tensor) -> Tensor:
        return self.fc(self.unrotate(features))

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Unlike MTP, the next draft pass takes the state from before the final norm."""
        return self.norm(*self.midlayer(self.embed(tokens), states, self.rope(positions), batch))

    def propose(self, hidden: Tensor, captured: bool) -> Tensor:
        return self.target_ids.index_select(0, super().propose(hidden, captured))
