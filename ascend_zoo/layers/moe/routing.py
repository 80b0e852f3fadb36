"""Mixture of experts: a router, the experts that it picks, and shared ones that every token gets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.kernels.moe import Scoring
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.lora import LowRank
from ascend_zoo.layers.mlp import MLP
from ascend_zoo.layers.moe.experts import Exchange, Experts
from ascend_zoo.parallel import Mesh, pad
from ascend_zoo.quantization import Quantizer, Shard
from ascend_zoo.quantization.dequantize import read_float
from ascend_zoo.quantization.shard import float_bias, join


class Router(Layer):
    """Picks k experts from the best `keep_groups` of `groups`, and weighs them.

    Softmax scores rank a group by its best expert. Sigmoid scores (DeepSeek V3) rank it by its best
    two, and add e_score_correction_bias to choose the experts but not to weigh them. So do sqrtsoftplus
    scores (DeepSeek V4), which have no groups.
    """

    def __init__(
        self,
        hidden: int,
        experts: int,
        k: int,
        *,
        scoring: Scoring,
        normalize: bool,
        groups: int = 1,
        keep_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.hidden, self.experts, self.k = hidden, experts, k
        self.scoring, self.normalize, self.scale = scoring, normalize, scale
        self.groups, self.keep_groups = groups, keep_groups

    def load(self, weights: Weights, num_shared: int = 0, shared_gate: Weights | None = None) -> None:
        """Every token also picks the `num_shared` experts after the routed ones, with a weight of 1.

        `shared_gate` is a further row of the router, whose sigmoid gives that weight instead.
        """
        rows = [Shard.whole(weights, self.experts, self.hidden)]
        rows += [Shard.whole(shared_gate, 1, self.hidden)] if shared_gate else []
        self.weight = join(rows, read_float, self.hidden, dtype=torch.float32)
        self.bias = float_bias(rows, torch.float32)
        self.lora = LowRank.whole(weights, self.hidden, self.experts, may_split=False)
        self.load_choice(weights)
        self.shared_ids = (
            weights.put(self.experts + torch.arange(num_shared), torch.int32) if num_shared else None
        )

    def load_choice(self, weights: Weights) -> None:
        """Load what `choose` needs."""
        load, is_biased = partial(weights.load, dtype=torch.float32), self.scoring != "softmax"
        self.e_score_correction_bias = load("e_score_correction_bias", self.experts) if is_biased else None

    def choose(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and int32 ids of the routed experts. See `MoE.forward` for `input_ids`."""
        return kernels.route(
            logits,
            k=self.k,
            scoring=self.scoring,
            bias=self.e_score_correction_bias,
            groups=self.groups,
            keep_groups=self.keep_groups,
            group_score="top2" if self.scoring == "sigmoid" else "max",
            normalize=self.normalize,
            scale=self.scale,
        )

    def forward(self, x: Tensor, input_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Weights and expert ids, both [T, k], with a further column for each shared expert."""
        logits = kernels.linear(x.float(), self.weight, self.bias)
        weights, ids = self.choose(
            self.lora(x, logits) if self.lora else logits[:, : self.experts], input_ids
        )
        if self.shared_ids is None:
            return weights, ids
        shared_ids = self.shared_ids.expand(len(x), -1)
        ids = torch.cat([ids, shared_ids], 1)
        if logits.shape[1] == self.experts:
            return F.pad(weights, (0, len(self.shared_ids)), value=1), ids
        return torch.cat([weights, logits[:, -1:].sigmoid().expand_as(shared_ids)], 1), ids


class WithFloat32(NamedTuple):
    """An MoE layer's input, and a copy in float32 for its router."""

    x: Tensor
    wide: Tensor


class AlsoFloat32:
    """A `Quantizer` by which the norm before an MoE layer makes the router's copy in the same launch."""

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor | WithFloat32, Tensor]:
        normed, wide, total = kernels.add_rms_norm_cast(x, residual, weight, eps)
        return WithFloat32(normed, wide) if bias is None else normed + bias, total


class MoE(Layer):
    # Gets the router's ids, and whether they are for only this TP rank's share of the tokens.
    capture_routing: Callable[[Tensor, Batch, bool], None] | None = None

    def __init__(self, router: Router, width: int, shared_width: int = 0, limit: float | None = None) -> None:
        """`limit` clamps every expert's activations, as in `kernels.swiglu`."""
        super().__init__()
        self.gate, self.limit = router, limit
        self.experts = Experts(router.experts, router.hidden, width, router.k)
        self.shared_experts = (
            MLP(router.hidden, shared_width, reduce=False, limit=limit) if shared_width else None
        )
        self.merged: dict[str, Layer] = {}  # children whose weights `experts` and `gate` hold instead

    def mergeable(self) -> tuple[str, ...]:
        """The names of the shared MLP and of its gate, if any, provided that `shared` is just those."""
        return ("shared_experts",) if type(self).shared is MoE.shared else ()

    def load(self, weights: Weights) -> None:
        for name, earlier in self.merged.items():  # from an earlier load
            setattr(self, name, earlier)
        names, shards = self.mergeable(), list[Shard]()
        if names and (mlp := getattr(self, names[0])):
            whole = replace(weights / names[0], mesh=Mesh())
            shards = [*mlp.gate_up.shards(whole / "gate_up"), *mlp.down_proj.shards(whole / "down_proj")]
        if shards and self.experts.can_hold(weights / "experts", shards):
            self.merged = {name: getattr(self, name) for name in names}
        else:
            self.merged, names, shards = {}, (), []
        for name in names:
            setattr(self, name, None)
        self.experts.load(weights / "experts", shards)
        self.experts.method.limit = self.limit
        self.gate.load(weights / "gate", self.experts.num_shared, *(weights / name for name in names[1:]))
        for name, child in self.named_children():
            if isinstance(child, Layer) and child not in (self.gate, self.experts):
                child.load(weights / name)
        self.ranks, self.sequence = weights.mesh.tp, weights.mesh.sequence
        self.has_shared = bool(self.find(MLP))
        self.routes_its_input = self.ranks.size == 1 or weights.mesh.dp.size == self.sequence.size == 1

    def quantizer(self) -> Quantizer | None:
        plain = type(self).forward is MoE.forward and not self.gate.lora
        return AlsoFloat32() if plain and self.routes_its_input else None

    def exchange(self, max_tokens_across_dp: int, captured: bool) -> Exchange:
        """A router with adapters must see all of this replica's tokens, in their order."""
        return "all_gather" if self.gate.lora else self.experts.exchange(max_tokens_across_dp, captured)

    def shared(self, x: Tensor) -> Tensor:
        """The shared experts' output, not yet summed over TP ranks."""
        assert self.shared_experts
        return self.shared_experts(x)

    def forward(self, x: Tensor | WithFloat32, batch: Batch, input_ids: Tensor | None = None) -> Tensor:
        """Under sequence parallelism, x and the result are this rank's rows.

        A router that chooses by token needs all T `input_ids`.
        """
        ranks, sequence, tokens = self.ranks, self.sequence, len(batch.slot_mapping)
        x, wide = x if isinstance(x, WithFloat32) else (x, x)

        def route(rows: Tensor) -> tuple[Tensor, Tensor]:
            own_ids = input_ids if input_ids is None or gathers else pad(ranks.take(input_ids), len(rows))
            weights, ids = self.gate(wide if rows is x else rows, own_ids)
            if self.capture_routing:
                self.capture_routing(ids, batch, not gathers)
            return weights, ids

        exchange = self.exchange(batch.max_tokens_across_dp, batch.captured)
        gathers = exchange == "all_gather"
        whole = sequence.all_gather(x, tokens) if gathers or self.has_shared else x
        shared = kernels.in_background(partial(self.shared, whole), whole) if self.has_shared else None
        if gathers:
            own_tokens = bool(self.gate.lora) or input_ids is not None
            out = self.experts.forward_gathered(whole, route, batch, routes_own_tokens=own_tokens)
            out = out + shared() if shared else out
            return sequence.reduce_scatter(out) if sequence.size > 1 else ranks.all_reduce(out)
        mine = x if sequence.size > 1 else ranks.take(x)
        routed = self.experts.forward_sent(
            mine, len(ranks.own_rows(batch.slot_mapping)), route, batch, exchange
        )
        if sequence.size > 1:
            return routed + sequence.reduce_scatter(shared()) if shared else routed
        if shared is None:
            return ranks.all_gather(routed, tokens)
        # Each rank adds its routed rows to its shared output, so one all-reduce also gathers the routed rows.
        own = ranks.own_rows(out := shared())
        own += routed[: len(own)]
        return ranks.all_reduce(out)
