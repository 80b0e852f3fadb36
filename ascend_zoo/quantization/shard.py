"""One linear layer of the checkpoint, and the part of it that this rank holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_zoo.checkpoint.sources import FLOATS
from ascend_zoo.checkpoint.weights import Weights, fill


@dataclass(frozen=True)
class Shard:
    weights: Weights
    outputs: int
    inputs: int
    rows: slice
    columns: slice
    biased: bool = False

    @property
    def scheme(self) -> str:
        return self.weights.format.scheme(self.weights.name)

    @property
    def height(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def has_bias(self) -> bool:
        return self.biased or self.weights.adds("bias")

    def matrix(self, types: tuple[str, ...] = FLOATS) -> Tensor:
        """[height, width], on the host."""
        index = (self.rows, self.columns)
        return self.weights.read("weight", self.outputs, self.inputs, types=types, index=index)

    def channels(self, suffix: str, *trailing: int, types: tuple[str, ...] = FLOATS) -> Tensor:
        """A value for each output channel, [height], on the host."""
        return self.weights.read(suffix, self.outputs, *trailing, types=types, index=(self.rows,)).flatten()

    def addend(self, suffix: str, types: tuple[str, ...] = FLOATS) -> Tensor:
        """A bias. Ranks that split the inputs sum their results, so only the first may add it."""
        values = self.channels(suffix, types=types)
        return values if self.columns.start == 0 else torch.zeros_like(values)


def join(parts: Sequence[Shard], matrices: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    """The parts' matrices, one under another on the device, with one at a time on the host."""
    heights = [part.height for part in parts]
    joined = parts[0].weights.empty(sum(heights), parts[0].width, dtype=dtype)
    for rows, matrix in zip(joined.split(heights), matrices, strict=True):
        fill(rows, matrix)
    return joined


def float_bias(parts: Sequence[Shard]) -> Tensor | None:
    if not any(part.has_bias for part in parts):
        return None
    weights = parts[0].weights
    bias = weights.empty(sum(part.height for part in parts), dtype=weights.dtype)
    for part, rows in zip(parts, bias.split([part.height for part in parts]), strict=True):
        fill(rows, part.addend("bias") if part.has_bias else torch.zeros(part.height))
    return bias
