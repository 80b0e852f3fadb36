"""Linear layers. Each holds the quantization method that the checkpoint asks for."""

from collections.abc import Mapping

from torch import Tensor

from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.parallel import Group
from ascend_zoo.quantization import Activation, Quantizer, Shard, load_linear


class Linear(Layer):
    """Whole on every rank. Given a mapping of names to widths, it fuses those sibling layers into one."""

    def __init__(self, inputs: int, outputs: int | Mapping[str, int], *, bias: bool = False) -> None:
        super().__init__()
        self.inputs, self.outputs, self.biased = inputs, outputs, bias

    def split(self, ranks: Group, outputs: int) -> tuple[slice, slice]:
        """This rank's rows and columns."""
        return slice(0, outputs), slice(0, self.inputs)

    def shards(self, weights: Weights) -> list[Shard]:
        if isinstance(self.outputs, int):
            parts = [(weights, self.outputs)]
        else:
            parts = [(weights.parent / name, outputs) for name, outputs in self.outputs.items()]
        return [
            Shard(part, outputs, self.inputs, *self.split(weights.mesh.tp, outputs), self.biased)
            for part, outputs in parts
        ]

    def load(self, weights: Weights) -> None:
        shards = self.shards(weights)
        self.method, self.widths = load_linear(shards), [shard.height for shard in shards]

    def quantizer(self) -> Quantizer | None:
        return self.method.quantizer

    def forward(self, x: Activation) -> Tensor:
        return self.method(x)

    def parts(self, x: Activation) -> tuple[Tensor, ...]:
        """The result of each fused layer."""
        return self(x).split(self.widths, -1)


class ColumnLinear(Linear):
    """Ranks split the outputs, in whole heads of `unit` channels."""

    def __init__(
        self, inputs: int, outputs: int | Mapping[str, int], *, unit: int = 1, bias: bool = False
    ) -> None:
        super().__init__(inputs, outputs, bias=bias)
        self.unit = unit

    def split(self, ranks: Group, outputs: int) -> tuple[slice, slice]:
        return ranks.share(outputs, self.unit), slice(0, self.inputs)

    def heads(self, x: Activation) -> tuple[Tensor, ...]:
        """The result of each fused layer, as [T, heads, unit]."""
        return tuple(part.unflatten(-1, (-1, self.unit)) for part in self.parts(x))


class RowLinear(Linear):
    """Ranks split the inputs and sum their results, unless the caller has more to add first."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, reduce: bool = True) -> None:
        super().__init__(inputs, outputs, bias=bias)
        self.reduce = reduce

    def split(self, ranks: Group, outputs: int) -> tuple[slice, slice]:
        return slice(0, outputs), ranks.share(self.inputs)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.ranks = weights.mesh.tp

    def forward(self, x: Activation) -> Tensor:
        return self.ranks.all_reduce(self.method(x)) if self.reduce else self.method(x)
