"""LoRA for S adapters at once: y += B·A·x, with each token's own A and B.

One matmul applies every adapter's A to every token. The results of all but the token's own adapter are
zeroed, and a second matmul applies every B. So shapes and launches do not depend on a step's adapters, and
nothing is gathered or sorted. A fused layer stacks its parts' factors, so A has R = parts * rank rows.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.checkpoint.adapter import Factors
from ascend_zoo.layers.base import Layer
from ascend_zoo.parallel import ALONE
from ascend_zoo.quantization import Shard


class LowRank(Layer):
    """One layer's A [S, R, inputs] and Bᵀ [S, R, outputs], sharded like the layer's own weight.

    That leaves one factor replicated. --fully-sharded-loras splits it too, and costs one more collective.
    """

    a: Tensor
    b: Tensor
    all_a: Tensor
    all_b: Tensor
    lora_mask: Tensor  # [max tokens, S, 1]: false only at a token's lora_index. The runtime owns and fills it

    def __init__(self, parts: Sequence[Shard], *, row_parallel: bool = False) -> None:
        """`row_parallel` means that ranks split the inputs, and will sum their results."""
        super().__init__()
        weights = parts[0].weights
        assert weights.lora
        self.parts, self.rank, max_loras = parts, weights.lora.rank, weights.lora.max_loras
        ranks = weights.mesh.tp if weights.lora.fully_sharded else ALONE
        self.splits_a, self.splits_b = (ALONE, ranks) if row_parallel else (ranks, ALONE)
        self.fused_rank, self.outputs = len(parts) * self.rank, sum(part.height for part in parts)
        rows, columns = self.splits_a.rows_each(self.fused_rank), self.splits_b.rows_each(self.outputs)
        a = weights.empty(max_loras, rows, parts[0].width, dtype=weights.dtype).zero_()
        b = weights.empty(max_loras, self.fused_rank, columns, dtype=weights.dtype).zero_()
        self.register_runtime_tensors(a=a, b=b, all_a=a.flatten(0, 1), all_b=b.flatten(0, 1).T)

    @classmethod
    def whole(cls, weights: Weights, inputs: int, outputs: int) -> "LowRank":
        return cls([Shard(weights, outputs, inputs, slice(0, outputs), slice(0, inputs))])

    def arrange(self, adapter: Mapping[str, Factors]) -> tuple[Tensor, Tensor] | None:
        """An adapter's entries of `a` and `b`, on the host, or None if it has no factors for this layer."""
        if not any(part.weights.name in adapter for part in self.parts):
            return None
        a = torch.zeros(len(self.parts), self.rank, self.parts[0].width)
        b = [torch.zeros(self.rank, part.height) for part in self.parts]
        for number, part in enumerate(self.parts):
            if (factors := adapter.get(name := part.weights.name)) is None:
                continue
            if (shape := [len(factors.b), factors.a.shape[1]]) != (own := [part.outputs, part.inputs]):
                raise CheckpointError(
                    f"its {name} is {shape}, not {own}; serve the base that it was made for"
                )
            if not all(factor.to(self.a.dtype).isfinite().all() for factor in factors):
                raise CheckpointError(f"{name} is not finite in {self.a.dtype}; train it again")
            a[number, : len(factors.a)] = factors.a[:, part.columns]
            b[number][: len(factors.a)] = factors.b[part.rows].T
        return self.splits_a.take(a.flatten(0, 1)), self.splits_b.take(torch.block_diag(*b).T).T

    def expand(self, low: Tensor, rows: Tensor | slice | None = None) -> Tensor:
        """B·low, for low = A·x [T, S * R]. `rows` selects among the step's tokens, if low has only some."""
        lora_mask = self.lora_mask[: len(low)] if rows is None else self.lora_mask[rows]
        low = low.reshape(len(low), len(self.a), -1)
        if self.splits_a.size > 1:
            low = self.splits_a.gather_columns(low.flatten(0, 1), self.fused_rank)
            low = low.unflatten(0, (-1, len(self.a)))
        # Multiplying by a mask would let one adapter's overflow reach another's tokens as NaN.
        low = self.splits_b.all_reduce(low.masked_fill(lora_mask, 0))
        return kernels.linear(low.flatten(1), self.all_b)

    def forward(self, x: Tensor, y: Tensor, rows: Tensor | slice | None = None) -> Tensor:
        """y + B·A·x, written over y."""
        change = self.expand(kernels.linear(x, self.all_a), rows)
        if self.splits_b.size == 1:
            return y.add_(change)
        own = self.splits_b.own_rows(y.T).T
        own += change[:, : own.shape[1]]
        return y

    def look_up(self, tokens: Tensor, y: Tensor) -> Tensor:
        """`forward` for an embedding, whose x is the one-hot form of `tokens`."""
        return y.add_(self.expand(self.all_a.index_select(1, tokens).T.contiguous()))
