"""The outline that every family shares: embed, a stack of pre-norm blocks, norm, head."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.layers.base import Layer, Layers
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.draft import Draft
from ascend_zoo.layers.embedding import Vocabulary
from ascend_zoo.layers.norm import AddRMSNorm
from ascend_zoo.layers.rope import Rope, Rotation


def require_settings(
    config: Mapping[str, Any], fixed: Mapping[str, object], file: str = "config.json"
) -> None:
    """Refuse a setting at any value but the one that is implemented."""
    for key, value in {"hidden_act": "silu", **fixed}.items():
        if (found := config.get(key, value)) != value:
            raise CheckpointError(f"{file} has {key} = {found!r}; only {value!r} is supported")


class Block(Layer):
    """x += attention(norm(x)); x += mlp(norm(x)), with each addition left to the norm that follows."""

    def __init__(
        self, config: Any, attention: Layer, mlp: Layer, norm: type[AddRMSNorm] = AddRMSNorm
    ) -> None:
        super().__init__()
        self.input_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def load(self, weights: Weights) -> None:
        super().load(weights)
        weights.skip("self_attn.rotary_emb")  # older exports store the frequencies
        self.input_layernorm.consumers_want = self.self_attn.quantizer()
        self.post_attention_layernorm.consumers_want = self.mlp.quantizer()

    def forward(
        self, x: Tensor, residual: Tensor | None, rope: Rotation, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        normed, residual = self.input_layernorm(x, residual)
        normed, stream = self.post_attention_layernorm(self.self_attn(normed, rope, batch), residual)
        return self.mlp(normed), stream


class Decoder(Layer):
    def __init__(
        self, config: Any, rope: Rope, blocks: Iterable[Layer], norm: type[AddRMSNorm] = AddRMSNorm
    ) -> None:
        super().__init__()
        self.embed_tokens = Vocabulary(config.vocab_size, config.hidden_size)
        self.rope = rope
        self.layers = Layers(blocks)
        self.norm = norm(config.hidden_size, config.rms_norm_eps)
        self.taps: tuple[int, ...] = ()  # a draft may ask for the residual stream that enters these layers

    def forward(self, x: Tensor, positions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The normed final states, and what a draft reads: the taps side by side, or else the same."""
        rope, residual, tapped = self.rope(positions), None, {}
        for number, block in enumerate(self.layers):
            if number in self.taps:
                tapped[number] = x if residual is None else x + residual
            x, residual = block(x, residual, rope, batch)
        hidden, _ = self.norm(x, residual)
        return hidden, torch.cat([tapped[number] for number in self.taps], -1) if self.taps else hidden


class CausalLM(Layer):
    """A family's top class. Its argument and method names are the ones that vLLM's registry looks for."""

    config_class: ClassVar[Any]  # transformers' class for config.json
    fixed: ClassVar[dict[str, object]] = {}  # settings of which the family implements only one value

    def __init__(self, config: Any = None, *, vllm_config: Any = None) -> None:
        super().__init__()
        given = config or vllm_config.model_config.hf_text_config
        # Under --trust-remote-code the checkpoint brings a config class of its own, with other defaults.
        self.config = self.config_class.from_dict(given.to_dict())
        require_settings(vars(self.config), self.fixed)
        self.model = self.decoder(self.config)
        tied = self.config.tie_word_embeddings
        self.lm_head = None if tied else Vocabulary(self.config.vocab_size, self.config.hidden_size)

    def decoder(self, config: Any) -> Decoder:
        raise NotImplementedError

    def draft_modules(self) -> list[str]:
        """Where the checkpoint keeps multi-token prediction layers, which are not part of this model."""
        count = getattr(self.config, "num_nextn_predict_layers", None) or 0
        return [f"model.layers.{len(self.model.layers) + number}" for number in range(count)]

    def mtp(self) -> Draft | None:
        """The draft that those layers make, if the family has one."""
        return None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.format = weights.format
        if weights.format.rotates_for_mtp:
            weights.skip("rot.weight")
        for unused in self.draft_modules() + ([] if self.lm_head else ["lm_head.weight"]):
            weights.skip(unused)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.model(self.embed_input_ids(input_ids), positions, batch)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).logits(hidden)
