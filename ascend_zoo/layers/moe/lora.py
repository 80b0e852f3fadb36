"""LoRA for routed experts: `layers/lora.py`'s two matmuls and mask, as grouped matmuls.

A rank's experts serve the tokens of all D data-parallel ranks, and each of those fills its own S slots.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.checkpoint.adapter import Factors
from ascend_zoo.checkpoint.adapter_base import Fitted
from ascend_zoo.layers.lora import LoraLayer
from ascend_zoo.quantization import ExpertsMethod

Holding = tuple[Sequence[int], slice]  # a rank's experts, and its part of their width
PROJECTIONS = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")


class ExpertsLowRank(LoraLayer):
    """For gate_up and for down: A [experts, inputs, D * S * R] and Bᵀ [experts, D * S * R, outputs]."""

    spans_dp = True
    gate_up_a: Tensor
    gate_up_b: Tensor
    down_a: Tensor
    down_b: Tensor

    def __init__(
        self, weights: Weights, shape: tuple[int, int, int], holdings: list[Holding], alignment: int
    ) -> None:
        """`shape` is a whole layer's experts, hidden size and width. `holdings` has one for each DP rank."""
        super().__init__(weights)
        (count, self.hidden, self.width), self.dp, self.prefix = shape, weights.mesh.dp, weights.name
        self.holdings, self.alignment = holdings, alignment
        self.names = [f"{self.prefix}.{number}.{name}" for number in range(count) for name in PROJECTIONS]
        self.rank, self.num_slots = self.limits.rank_of(self.names[0]), self.dp.size * self.limits.max_loras
        shapes = self.shapes(holdings[self.dp.rank], self.num_slots)
        zeros = (weights.empty(*each, dtype=weights.dtype).zero_() for each in shapes)
        self.register_runtime_tensors(
            **dict(zip(("gate_up_a", "gate_up_b", "down_a", "down_b"), zeros, strict=True))
        )

    def shapes(self, holding: Holding, slots: int) -> list[tuple[int, int, int]]:
        (experts, part), rank = holding, slots * self.rank
        width = kernels.align(part.stop - part.start, self.alignment)
        matrices = (self.hidden, 2 * rank), (2 * rank, 2 * width), (width, rank), (rank, self.hidden)
        return [(len(experts), *matrix) for matrix in matrices]

    def slots(self) -> list[Tensor]:
        pairs = (self.gate_up_a, 2), (self.gate_up_b, 1), (self.down_a, 2), (self.down_b, 1)
        return [each.unflatten(axis, (self.num_slots, -1)).movedim(axis, 0) for each, axis in pairs]

    def entries(self, adapter: Fitted) -> list[Tensor]:
        """The four entries of DP rank 0, then those of DP rank 1, and so on."""
        if adapter.factors.keys().isdisjoint(self.names):
            return []
        return [entry for holding in self.holdings for entry in self.entries_for(adapter, holding)]

    def entries_for(self, adapter: Fitted, holding: Holding) -> list[Tensor]:
        entries, (experts, part) = list(map(torch.zeros, self.shapes(holding, 1))), holding
        for expert, gate_up_a, gate_up_b, down_a, down_b in zip(experts, *entries, strict=True):
            a, b = self.gate_up(adapter, expert)
            own = b.unflatten(0, (2, -1))[:, part].permute(2, 0, 1)  # [r, gate or up, this rank's width]
            gate_up_a[:, : len(a)], gate_up_b.unflatten(1, (2, -1))[: len(a), :, : own.shape[2]] = a.T, own
            a, b = self.factors(adapter, f"{expert}.down_proj", self.hidden, self.width)
            down_a[: own.shape[2], : len(a)], down_b[: len(a)] = a[:, part].T, b.T
        return entries

    def factors(self, adapter: Fitted, name: str, outputs: int, inputs: int) -> Factors:
        """Of rank 0 if the adapter has none."""
        name, none = f"{self.prefix}.{name}", Factors(torch.zeros(0, inputs), torch.zeros(outputs, 0))
        return self.checked(adapter.factors.get(name, none), name, outputs, inputs)

    def gate_up(self, adapter: Fitted, expert: int) -> Factors:
        gate, up = (self.factors(adapter, f"{expert}.{n}", self.width, self.hidden) for n in PROJECTIONS[:2])
        fused = self.factors(adapter, f"{expert}.gate_up_proj", 2 * self.width, self.hidden)
        return Factors(
            torch.cat([gate.a, up.a, fused.a]), torch.cat([torch.block_diag(gate.b, up.b), fused.b], 1)
        )

    def slots_of_tokens(self, tokens: int) -> Tensor:
        """[T, D * S]: 1 at each of this rank's tokens' slot. Floats, so that it can be dispatched like x."""
        own, later = self.limits.max_loras, self.dp.size - 1 - self.dp.rank
        return F.pad((~self.lora_mask[:tokens, :, 0]).to(self.dtype), (self.dp.rank * own, later * own))

    def forward(self, method: ExpertsMethod, rows: Tensor, counts: Tensor, slots: Tensor) -> Tensor:
        """The experts' results for float `rows`. `slots` is `slots_of_tokens`, sorted like the rows."""
        others = (slots == 0)[..., None]

        def matmul(x: Tensor, a: Tensor, b: Tensor, *operands: Tensor) -> Tensor:
            low = (
                kernels.grouped_matmul(x, a, counts).unflatten(1, (self.num_slots, -1)).masked_fill(others, 0)
            )
            return method.matmul(x, counts, *operands).add_(kernels.grouped_matmul(low.flatten(1), b, counts))

        hidden = kernels.swiglu(matmul(rows, self.gate_up_a, self.gate_up_b, *method.gate_up), method.limit)
        return matmul(hidden, self.down_a, self.down_b, *method.down)
