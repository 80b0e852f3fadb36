"""LoRA for S adapters at once: y += B·A·x, with each token's own A and B.

One matmul applies every adapter's A to every token. The results of all but the token's own adapter are
zeroed, and a second matmul applies every B. So shapes and launches do not depend on a step's adapters, and
nothing is gathered or sorted. A fused layer stacks its parts' factors, so A has R = parts * rank rows.

An adapter may also replace whole weights, as `modules_to_save` does. Those are too large to keep room for in
every slot, so a step that uses them runs eagerly, and computes each such layer once more for each adapter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import CheckpointError, Weights
from ascend_zoo.checkpoint.adapter import Factors
from ascend_zoo.checkpoint.adapter_base import Fitted, Trained
from ascend_zoo.layers.base import Layer
from ascend_zoo.parallel import ALONE, Group, pad
from ascend_zoo.quantization import Shard

Rows = Tensor | slice | None  # which of the step's tokens an input holds. None means all


class LoraLayer(Layer):
    """The part of a layer that adapters change. The runtime fills its slots, its mask and `trained`."""

    lora_mask: Tensor  # [max tokens, S, 1]: false only at a token's lora_index
    spans_dp = False  # it serves other DP ranks' tokens too, and has S slots for each of those ranks

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        assert weights.lora
        self.limits, self.dtype = weights.lora, weights.dtype
        self.names: list[str] = []  # the modules that it stands for
        self.trained: dict[int, dict[str, Trained]] = {}  # by lora_index, for this step's adapters

    def slots(self) -> list[Tensor]:
        """Device tensors with an entry for each slot. An entry of zeros changes nothing."""
        return []

    def entries(self, adapter: Fitted) -> list[Tensor]:
        """An adapter's entry for each of `slots`, on the host. Empty if it has no factors for this layer."""
        return []

    def trained_parts(self, adapter: Fitted) -> dict[str, Trained]:
        """This rank's part of each module that the adapter has trained whole, on the host."""
        return {}

    def checked(self, factors: Factors, name: str, outputs: int, inputs: int) -> Factors:
        require_shape(name, (len(factors.b), factors.a.shape[1]), (outputs, inputs))
        if (rank := len(factors.a)) > self.limits.rank_of(name):
            flag = "expert-lora" if self.limits.expert_rank and ".experts." in name else "lora"
            most = self.limits.rank_of(name.removesuffix("gate_up_proj"))
            raise CheckpointError(f"{name} has rank {rank}; raise --max-{flag}-rank from {most}")
        return factors


def require_shape(name: str, shape: Sequence[int], own: Sequence[int]) -> None:
    if list(shape) != list(own):
        raise CheckpointError(
            f"its {name} is {list(shape)}, not {list(own)}; serve the base that it was made for"
        )


def takes_adapters(*modules: Weights) -> bool:
    return any(each.lora and each.lora.covers(each.name) for each in modules)


class LowRank(LoraLayer):
    """One layer's A [S, R, inputs] and Bᵀ [S, R, outputs], sharded like the layer's own weight.

    That leaves one factor replicated. --fully-sharded-loras splits it too, and costs one more collective.
    """

    a: Tensor
    b: Tensor
    all_a: Tensor
    all_b: Tensor

    def __init__(self, parts: Sequence[Shard], *, row_parallel: bool = False, may_split: bool = True) -> None:
        """`row_parallel` means that ranks split the inputs, and will sum their results."""
        super().__init__(weights := parts[0].weights)
        self.parts, self.names = parts, [part.weights.name for part in parts]
        ranks = weights.mesh.tp if self.limits.fully_sharded and may_split else ALONE
        self.splits_a, self.splits_b = (ALONE, ranks) if row_parallel else (ranks, ALONE)
        self.adds_shift = not row_parallel or weights.mesh.tp.rank == 0  # a sum over ranks has it once
        self.sharing_a = list(dict.fromkeys(self.names))  # parts of one module share its A
        self.fused_rank, self.widths = len(self.sharing_a) * self.limits.rank, [part.height for part in parts]
        rows, columns = self.splits_a.rows_each(self.fused_rank), self.splits_b.rows_each(sum(self.widths))
        a = weights.empty(self.limits.max_loras, rows, parts[0].width, dtype=weights.dtype).zero_()
        b = weights.empty(self.limits.max_loras, self.fused_rank, columns, dtype=weights.dtype).zero_()
        self.register_runtime_tensors(a=a, b=b, all_a=a.flatten(0, 1), all_b=b.flatten(0, 1).T)

    @classmethod
    def whole(
        cls, weights: Weights, inputs: int, outputs: int, *, may_split: bool = True
    ) -> "LowRank | None":
        """For a layer whose input and result every rank has whole. None if it takes no adapters."""
        return (
            cls([Shard.whole(weights, outputs, inputs)], may_split=may_split)
            if takes_adapters(weights)
            else None
        )

    def slots(self) -> list[Tensor]:
        return [self.a, self.b]

    def entries(self, adapter: Fitted) -> list[Tensor]:
        if adapter.factors.keys().isdisjoint(self.names):
            return []
        a = torch.zeros(len(self.sharing_a), self.limits.rank, self.parts[0].width)
        b = torch.zeros(len(self.sharing_a), self.limits.rank, sum(self.widths))
        for name, part, own in zip(self.names, self.parts, b.split(self.widths, 2), strict=True):
            if name in adapter.factors:
                factors = self.checked(adapter.factors[name], name, part.outputs, part.inputs)
                number, rank = self.sharing_a.index(name), len(factors.a)
                a[number, :rank], own[number, :rank] = factors.a[:, part.columns], factors.b[part.rows].T
        return [self.splits_a.take(a.flatten(0, 1)), self.splits_b.take(b.flatten(0, 1).T).T]

    def trained_parts(self, adapter: Fitted) -> dict[str, Trained]:
        pairs = zip(self.names, self.parts, strict=True)
        own = [
            (name, self.shard(adapter.trained[name], part)) for name, part in pairs if name in adapter.trained
        ]
        if len(parts := dict(own)) < len(own):
            raise CheckpointError(f"it needs DoRA or a whole weight in {own[0][0]}; merge it into the base")
        return parts

    def shard(self, trained: Trained, part: Shard) -> Trained:
        weight, gain, shift = trained
        for tensor in (each for each in trained if each is not None):
            require_shape(part.weights.name, tensor.shape, (part.outputs, part.inputs)[: tensor.ndim])
        return Trained(
            None if weight is None else weight[part.rows, part.columns],
            None if gain is None else gain[part.rows],
            shift[part.rows] if shift is not None and self.adds_shift else None,
        )

    def mask(self, count: int, rows: Rows) -> Tensor:
        return self.lora_mask[:count] if rows is None else self.lora_mask[rows]

    def expand(self, low: Tensor, rows: Rows = None) -> Tensor:
        """B·low, for low = A·x [T, S * R]."""
        lora_mask, low = self.mask(len(low), rows), low.reshape(len(low), len(self.a), -1)
        if self.splits_a.size > 1:
            low = self.splits_a.gather_columns(low.flatten(0, 1), self.fused_rank)
            low = low.unflatten(0, (-1, len(self.a)))
        # Multiplying by a mask would let one adapter's overflow reach another's tokens as NaN.
        low = self.splits_b.all_reduce(low.masked_fill(lora_mask, 0))
        return kernels.linear(low.flatten(1), self.all_b)

    def forward(self, x: Tensor, y: Tensor, rows: Rows = None) -> Tensor:
        """y + B·A·x, written over y."""
        change = self.expand(kernels.linear(x, self.all_a), rows)
        for own, others, trained in self.trained_columns(y, rows):
            if trained.weight is not None:
                own.copy_(own.where(others, kernels.linear(x.to(y.dtype), trained.weight.to(y.dtype))))
        if self.splits_b.size == 1:
            y.add_(change)
        else:
            own = self.splits_b.own_rows(y.T).T
            own += change[:, : own.shape[1]]
        for own, others, (_, gain, shift) in self.trained_columns(y, rows):
            scaled = own if gain is None else own * gain
            own.copy_(own.where(others, scaled if shift is None else scaled + shift))
        return y

    def trained_columns(self, y: Tensor, rows: Rows) -> list[tuple[Tensor, Tensor, Trained]]:
        """For each module trained whole: its columns of y, a mask of all other tokens, and its tensors."""
        return [
            (columns, self.mask(len(y), rows)[:, lora_index], modules[name])
            for lora_index, modules in self.trained.items()
            for name, columns in zip(self.names, y.split(self.widths, 1), strict=True)
            if name in modules
        ]


class LowRankByHead(LowRank):
    """For a weight whose rows are one matrix for each head or group of heads, as in `kernels.head_matmul`."""

    def __init__(self, shard: Shard) -> None:
        super().__init__([shard], may_split=False)

    def trained_parts(self, adapter: Fitted) -> dict[str, Trained]:
        """It takes factors alone."""
        return {}

    def b_by_head(self, heads: int) -> Tensor:
        """[heads, outputs, S * R]"""
        return self.all_b.unflatten(0, (heads, -1))

    def own_adapter(self, low: Tensor) -> Tensor:
        """Zero all but each token's own adapter in low [T, heads, S * R]."""
        return low.unflatten(2, (len(self.a), -1)).masked_fill(self.lora_mask[: len(low), None], 0).flatten(2)

    def of_heads(self, x: Tensor, first_output: int = 0) -> Tensor:
        """B·A·x for x [T, heads, inputs], with each head's own rows of B from `first_output` on."""
        low = kernels.linear(x.flatten(0, 1), self.all_a).unflatten(0, x.shape[:2])
        b = self.b_by_head(x.shape[1])[:, first_output:]
        return torch.bmm(self.own_adapter(low).transpose(0, 1), b.mT).transpose(0, 1)


class EmbeddingLowRank(LowRank):
    """An embedding is a linear layer whose x is the one-hot form of the tokens."""

    def shard(self, trained: Trained, part: Shard) -> Trained:
        assert trained.weight is not None
        require_shape(part.weights.name, trained.weight.shape, (part.inputs, part.outputs))
        return Trained(trained.weight)

    def forward(self, x: Tensor, y: Tensor, rows: Rows = None) -> Tensor:
        for _, others, (table, _, _) in self.trained_columns(y, rows):
            assert table is not None
            y = y.where(others, table.index_select(0, x))
        return y.add_(self.expand(self.all_a.index_select(1, x).T.contiguous()))


class TrainedNorm(LoraLayer):
    """An RMS norm's weight, for the adapters that replace it. `ranks` split the norm's rows."""

    def __init__(self, weights: Weights, size: int, eps: float, offset: int, ranks: Group) -> None:
        super().__init__(weights)
        self.names, self.size, self.eps, self.offset, self.ranks = [weights.name], size, eps, offset, ranks

    def trained_parts(self, adapter: Fitted) -> dict[str, Trained]:
        (name,) = self.names
        if name not in adapter.trained or (weight := adapter.trained[name].weight) is None:
            return {}
        require_shape(name, weight.shape, (self.size,))
        return {name: Trained(gain=self.offset + weight.float())}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for lora_index, modules in self.trained.items():
            ((_, gain, _),) = modules.values()
            assert gain is not None
            others = pad(self.lora_mask[self.ranks.rank * len(y) :][: len(y), lora_index], len(y))
            y = y.where(others.view(-1, *[1] * (y.ndim - 1)), kernels.rms_norm(x, gain, self.eps))
        return y
