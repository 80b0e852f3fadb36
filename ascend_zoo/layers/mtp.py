"""DeepSeek's multi-token prediction layer. One stored layer serves every depth."""

import torch
from torch import Tensor

from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.decoder import Block, CausalLM
from ascend_zoo.layers.draft import Draft
from ascend_zoo.layers.embedding import Vocabulary
from ascend_zoo.layers.linear import Linear
from ascend_zoo.layers.norm import AddRMSNorm, RMSNorm


class SharedHead(Layer):
    """Despite its name it is not lm_head: QuaRot folds a different norm into each."""

    def __init__(self, vocabulary: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.norm = AddRMSNorm(hidden, eps)
        self.head = Vocabulary(vocabulary, hidden)


class DeepseekMTP(Draft):
    inline = ("block",)

    def __init__(self, target: CausalLM, block: Block) -> None:
        super().__init__()
        config = target.config
        self.prefix, self.rope = target.draft_modules()[0], target.model.rope.forward
        self.embed_tokens = Vocabulary(config.vocab_size, config.hidden_size)
        self.enorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hnorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.block = block
        self.shared_head = SharedHead(config.vocab_size, config.hidden_size, config.rms_norm_eps)

    def load(self, weights: Weights) -> None:
        super().load(weights / self.prefix)

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x = self.eh_proj(torch.cat([self.enorm(self.embed_tokens(tokens)), self.hnorm(states)], -1))
        hidden, _ = self.shared_head.norm(*self.block(x, None, self.rope(positions), batch))
        return hidden, hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.shared_head.head.logits(hidden)
