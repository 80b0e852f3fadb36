"""DeepSeek V4, Flash and Pro: compressed attention and experts, around a residual of four streams."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import DeepseekV4Config

from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.kernels.limits import LATENT_SIZE, MHC_STREAMS
from ascend_zoo.layers import Batch, CausalLM, Decoder, Draft, Layer, MoE, RMSNorm, Rope, Rotation, Router
from ascend_zoo.layers.attention.compressed import Slots
from ascend_zoo.layers.decoder import ModelOutput
from ascend_zoo.models.deepseek_v4.attention import RATIOS, SLIDING, Attention
from ascend_zoo.models.deepseek_v4.mtp import DeepseekV4MTP
from ascend_zoo.models.deepseek_v4.streams import HyperConnection, HyperHead


class HashRouter(Router):
    """The first layers look each token's experts up in a table. Their scores only weigh those experts."""

    def __init__(self, vocab_size: int, *sizes: int, **scoring: Any) -> None:
        super().__init__(*sizes, **scoring)
        self.vocab_size = vocab_size

    def load_choice(self, weights: Weights) -> None:
        table = weights.read("tid2eid", self.vocab_size, self.k, types=("I64", "I32"))
        if not (table.is_meta or 0 <= table.min() <= table.max() < self.experts):
            raise CheckpointError(
                f"{weights.name}.tid2eid names experts that do not exist; download it again"
            )
        self.tid2eid = weights.put(table, torch.int32)

    def choose(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        assert input_ids is not None
        ids = self.tid2eid.index_select(0, input_ids)
        scores = F.softplus(logits.gather(1, ids.long())).sqrt()
        return scores * self.scale / (scores.sum(1, keepdim=True) + 1e-20), ids


class SublayerNorm(RMSNorm):
    """Norms the mix of the streams that attention or the experts read."""

    sequence_parallel = True


class Block(Layer):
    def __init__(self, config: Any, attention: str = SLIDING, mlp: str = "moe") -> None:
        super().__init__()
        self.has_entries, self.is_hashed = attention != SLIDING, mlp == "hash_moe"
        sizes = config.hidden_size, config.n_routed_experts, config.num_experts_per_tok
        scoring: dict[str, Any] = {
            "scoring": "sqrtsoftplus",
            "normalize": True,
            "scale": config.routed_scaling_factor,
        }
        router = (
            HashRouter(config.vocab_size, *sizes, **scoring) if self.is_hashed else Router(*sizes, **scoring)
        )
        self.attn_hc, self.ffn_hc = HyperConnection(config), HyperConnection(config)
        self.input_layernorm = SublayerNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, attention)
        self.post_attention_layernorm = SublayerNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MoE(
            router, config.moe_intermediate_size, config.moe_intermediate_size, config.swiglu_limit
        )

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.sequence = weights.mesh.sequence

    def forward(self, streams: Tensor, input_ids: Tensor, rope: Rotation, batch: Batch) -> Tensor:
        """Under sequence parallelism, `streams` has only this rank's rows."""

        def attention(x: Tensor) -> Tensor:
            x = self.sequence.all_gather(self.input_layernorm(x), len(input_ids))
            return self.self_attn(x, rope, batch.shared(Slots, rope.positions))

        def experts(x: Tensor) -> Tensor:
            return self.mlp(self.post_attention_layernorm(x), batch, input_ids if self.is_hashed else None)

        return self.ffn_hc(self.attn_hc(streams, attention), experts)


class DeepseekV4Decoder(Decoder):
    def __init__(self, config: Any) -> None:
        # A layer with entries uses the second rotation, which has YaRN, for its window too.
        plain, compress = (
            Rope(config.qk_rope_head_dim, config.rope_parameters[key]) for key in ("main", "compress")
        )
        blocks = map(partial(Block, config), config.layer_types, config.mlp_layer_types)
        super().__init__(config, plain, blocks)
        self.compress_rope, self.hc_head = compress, HyperHead(config)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.compress_rope.load(weights)
        if self.is_last:
            self.hc_head.load(weights / "hc_head")
        else:
            weights.skip("hc_head")

    def forward(self, streams: Tensor, input_ids: Tensor, positions: Tensor, batch: Batch) -> ModelOutput:  # type: ignore[override]
        """Both the next pipeline stage and the MTP layer take the streams unmerged, as [T, hc_mult * H]."""
        plain, compress = self.rope(positions), self.compress_rope(positions)
        streams = self.sequence.take(streams).contiguous()
        for block in self.layers:
            streams = block(streams, input_ids, compress if block.has_entries else plain, batch)
        gather = partial(self.sequence.all_gather, tokens=len(positions))
        unmerged = gather(streams).flatten(1)
        hidden = gather(self.norm(self.hc_head(streams), None)[0]) if self.is_last else unmerged
        return ModelOutput(hidden, unmerged)


class DeepseekV4ForCausalLM(CausalLM):
    config_class: ClassVar[Any] = DeepseekV4Config
    fixed: ClassVar[dict[str, object]] = {
        "attention_bias": False,
        "compress_rates": RATIOS,
        "hc_mult": MHC_STREAMS,
        "head_dim": LATENT_SIZE,
        "index_head_dim": 128,
        "mlp_bias": False,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_key_value_heads": 1,
        "scoring_func": "sqrtsoftplus",
    }

    def __init__(self, config: Any = None, *, vllm_config: Any = None) -> None:
        super().__init__(config, vllm_config=vllm_config)
        if vllm_config and vllm_config.model_config.enable_prompt_embeds:
            raise ValueError("DeepSeek V4 picks experts by token id; drop --enable-prompt-embeds")

    def decoder(self, config: Any) -> Decoder:
        return DeepseekV4Decoder(config)

    def draft_modules(self) -> list[str]:
        return ["mtp"]

    def mtp(self) -> Draft | None:
        return DeepseekV4MTP(self, Block(self.config)) if self.config.num_nextn_predict_layers else None

    def load(self, weights: Weights) -> None:
        unsupported = {
            "int8 caches; drop enable_sparse_c8 and its like from --additional-config": weights.int8_caches,
            "a draft with its own checkpoint; use the method mtp or ngram": weights.aux_hidden_state_layers,
        }
        for what in filter(unsupported.get, unsupported):
            raise ValueError(f"DeepSeek V4 does not support {what}")
        super().load(weights)

    def make_empty_intermediate_tensors(
        self, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return torch.zeros(tokens, MHC_STREAMS * self.hidden_size, dtype=dtype, device=device)

    def forward(
        self, input_ids: Tensor, positions: Tensor, batch: Batch, intermediate_tensors: Tensor | None = None
    ) -> ModelOutput:
        if intermediate_tensors is None:  # every stream starts as the embedding
            streams = self.embed_input_ids(input_ids)[:, None].expand(-1, MHC_STREAMS, -1)
        else:
            streams = intermediate_tensors.unflatten(1, (MHC_STREAMS, -1))
        return self.model(streams, input_ids, positions, batch)

    def watch_residual_stream(self, see: Callable[[int, Tensor], None]) -> list[RemovableHandle]:
        def after(point: int, _layer: Any, _inputs: Any, streams: Tensor) -> None:
            see(point, self.model.sequence.all_gather(streams.flatten(1)))

        return [
            block.get_submodule(name).register_forward_hook(partial(after, 2 * number + half))
            for number, block in zip(self.model.layer_numbers, self.model.layers, strict=True)
            for half, name in enumerate(["attn_hc", "ffn_hc"])
        ]
