"""DeepSeek V3's multi-token prediction: h' = block(eh_proj(norm(embed(next token)) ‖ norm(h))).

One stored layer serves every draft pass.
"""

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers import AddRMSNorm, Batch, Block, CausalLM, Draft, Linear, RMSNorm


class DeepseekMTP(Draft):
    def __init__(self, target: CausalLM, block: Block) -> None:
        super().__init__()
        config = target.config
        self.prefix, self.rope = target.draft_modules()[0], target.model.rope.forward
        self.borrowed = (target,)  # in a tuple, so that the target is not registered as a submodule
        self.enorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hnorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.block = block
        self.norm = AddRMSNorm(config.hidden_size, config.rms_norm_eps)

    def load(self, weights: Weights) -> None:
        (target,), own = self.borrowed, weights / self.prefix
        for name in ("enorm", "hnorm", "eh_proj"):
            getattr(self, name).load(own / name)
        self.block.load(own)
        self.norm.load(own / "shared_head.norm")
        # shared_head.head may differ from the target's lm_head, as QuaRot folds a different norm into each.
        table = target.model.embed_tokens
        self.embed_tokens = table.stored_copy(own / "embed_tokens", usually_stored=True)
        self.lm_head = table.stored_copy(own / "shared_head.head", usually_stored=True)
        self.embed = (self.embed_tokens or table).forward
        self.head = (self.lm_head or target.lm_head or table).logits
        rotates = weights.format.rotates_for_mtp
        self.rot = weights.load("rot.weight", table.hidden, table.hidden) if rotates else None

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        states = states if self.rot is None else kernels.linear(states, self.rot)
        x = self.eh_proj(torch.cat([self.enorm(self.embed(tokens)), self.hnorm(states)], -1))
        hidden, _ = self.norm(*self.block(x, None, self.rope(positions), batch))
        return hidden, hidden
