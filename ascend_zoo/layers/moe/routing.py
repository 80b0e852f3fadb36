"""Mixture of experts: a router, the experts that it picks, and shared ones that every token gets."""

from typing import Literal

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.mlp import MLP
from ascend_zoo.layers.moe.experts import Experts


class Router(Layer):
    """Picks k experts from the best `keep_groups` of `groups`, and weighs them.

    Softmax scores rank a group by its best expert. Sigmoid scores (DeepSeek V3) rank it by its best
    two, and a bias steers which experts are chosen but never how much they count.
    """

    def __init__(
        self,
        hidden: int,
        experts: int,
        k: int,
        *,
        scoring: Literal["sigmoid", "softmax"],
        normalize: bool,
        groups: int = 1,
        keep_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.hidden, self.experts, self.k = hidden, experts, k
        self.scoring, self.normalize, self.scale = scoring, normalize, scale
        self.groups, self.keep_groups = groups, keep_groups

    def load(self, weights: Weights) -> None:
        self.weight = weights.load("weight", self.experts, self.hidden, dtype=torch.float32)
        self.bias, self.e_score_correction_bias = None, None
        if weights.adds("bias"):
            self.bias = weights.load("bias", self.experts, dtype=torch.float32)
        if self.scoring == "sigmoid":
            self.e_score_correction_bias = weights.load(
                "e_score_correction_bias", self.experts, dtype=torch.float32
            )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and expert ids, both [T, k]."""
        return kernels.route(
            kernels.linear(x.float(), self.weight, self.bias),
            k=self.k,
            scoring=self.scoring,
            bias=self.e_score_correction_bias,
            groups=self.groups,
            keep_groups=self.keep_groups,
            group_score="top2" if self.scoring == "sigmoid" else "max",
            normalize=self.normalize,
            scale=self.scale,
        )


class MoE(Layer):
    def __init__(self, router: Router, width: int, shared_width: int = 0) -> None:
        super().__init__()
        self.gate = router
        self.experts = Experts(router.experts, router.hidden, width, router.k)
        self.shared_experts = MLP(router.hidden, shared_width, reduce=False) if shared_width else None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.ranks, self.sequence = weights.mesh.tp, weights.mesh.sequence
        self.has_shared = bool(self.find(MLP))

    def shared(self, x: Tensor) -> Tensor | None:
        """What every token gets beside its routed experts, as a partial sum."""
        return None if self.shared_experts is None else self.shared_experts(x)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Under sequence parallelism, x and the result are this rank's rows."""
        ranks, sequence, tokens, agreed = (
            self.ranks,
            self.sequence,
            len(batch.slot_mapping),
            batch.max_tokens_across_dp,
        )
        exchange = self.experts.exchange(agreed, batch.captured)
        if exchange == "all_gather":
            x = sequence.all_gather(x, tokens)
            routed, shared = self.experts.gathered(x, self.gate, agreed), self.shared(x)
            partial = routed if shared is None else routed + shared
            return sequence.reduce_scatter(partial) if sequence.size > 1 else ranks.all_reduce(partial)

        mine = x if sequence.size > 1 else ranks.take(x)
        routed = self.experts.sent(mine, len(ranks.own_rows(batch.slot_mapping)), self.gate, batch, exchange)
        shared = self.shared(sequence.all_gather(x, tokens)) if self.has_shared else None
        if sequence.size > 1:
            return routed if shared is None else routed + sequence.reduce_scatter(shared)
        if shared is None:
            return ranks.all_gather(routed, tokens)
        # The routed rows are complete, so only their own rank adds them. One collective then serves both.
        own = ranks.own_rows(shared)
        own += routed[: len(own)]
        return ranks.all_reduce(shared)
