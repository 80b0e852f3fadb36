"""Mixture of experts: route, sort the tokens by expert, run grouped products, and sum."""

from typing import Literal

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.mlp import MLP
from ascend_zoo.quantization import Expert, Shard, load_experts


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
        self.bias, self.steering = None, None
        if weights.adds("bias"):
            self.bias = weights.load("bias", self.experts, dtype=torch.float32)
        if self.scoring == "sigmoid":
            self.steering = weights.load("e_score_correction_bias", self.experts, dtype=torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and expert ids, both [T, k]."""
        return kernels.route(
            kernels.linear(x.float(), self.weight, self.bias),
            k=self.k,
            scoring=self.scoring,
            bias=self.steering,
            groups=self.groups,
            keep_groups=self.keep_groups,
            group_score="top2" if self.scoring == "sigmoid" else "max",
            normalize=self.normalize,
            scale=self.scale,
        )


class Experts(Layer):
    """Ranks split each expert's width, so the result is a partial sum."""

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.count, self.hidden, self.width = count, hidden, width

    def load(self, weights: Weights) -> None:
        mine, whole = weights.mesh.tp.share(self.width), slice(0, self.hidden)

        def expert(own: Weights) -> Expert:
            return Expert(
                Shard(own / "gate_proj", self.width, self.hidden, mine, whole),
                Shard(own / "up_proj", self.width, self.hidden, mine, whole),
                Shard(own / "down_proj", self.hidden, self.width, whole, mine),
            )

        self.method = load_experts([expert(weights / number) for number in range(self.count)])

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Σⱼ weights[t, j] · expert[ids[t, j]](x[t])"""
        rows, scale, counts, order = kernels.dispatch(x, ids, self.count, quantize=self.method.takes_int8)
        return kernels.combine(self.method(rows, scale, counts), order, weights)


class MoE(Layer):
    def __init__(self, router: Router, width: int, shared_width: int = 0) -> None:
        super().__init__()
        self.gate = router
        self.experts = Experts(router.experts, router.hidden, width)
        self.shared_experts = MLP(router.hidden, shared_width, reduce=False) if shared_width else None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.ranks = weights.mesh.tp

    def shared(self, x: Tensor) -> Tensor | None:
        """What every token gets beside its routed experts, as a partial sum."""
        return None if self.shared_experts is None else self.shared_experts(x)

    def forward(self, x: Tensor) -> Tensor:
        routed, shared = self.experts(x, *self.gate(x)), self.shared(x)
        return self.ranks.all_reduce(routed if shared is None else routed + shared)
