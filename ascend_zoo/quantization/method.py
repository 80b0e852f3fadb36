"""What a quantization method is, and the values that pass between a norm and one."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ascend_zoo import kernels
from ascend_zoo.checkpoint.module import Module, TensorList
from ascend_zoo.quantization.shard import Shard


class Int8(NamedTuple):
    values: Tensor
    scale: Tensor | None  # one a token, or None where the consumer's own static scale was used


Activation = Tensor | Int8


class Quantizer(Protocol):
    """How a method wants its input. Equal quantizers give equal results, so consumers can share one."""

    def __call__(self, x: Tensor) -> Int8: ...

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Int8, Tensor]:
        """quantize(norm(x + residual)) and x + residual, in one launch."""


class LinearMethod(Module, ABC):
    """y = x @ W.T + b, where W is the parts one under another."""

    quantizer: Quantizer | None = None

    def __init__(self, parts: Sequence[Shard]) -> None:
        super().__init__()
        self.dtype = parts[0].weights.dtype

    @abstractmethod
    def __call__(self, x: Activation) -> Tensor: ...

    @staticmethod
    def input_key(part: Shard) -> Hashable:
        """Parts can be joined only if this is equal for all."""
        return None

    def swiglu(self, gate_up: Tensor) -> Activation:
        """silu(gate) * up, in the form that this method takes most cheaply."""
        return kernels.swiglu(gate_up)


class SideBySide(LinearMethod):
    """Parts that cannot share one product."""

    def __init__(self, parts: Sequence[Shard], methods: Sequence[type[LinearMethod]]) -> None:
        super().__init__(parts)
        self.methods = nn.ModuleList(method([part]) for method, part in zip(methods, parts, strict=True))

    def __call__(self, x: Activation) -> Tensor:
        return torch.cat([method(x) for method in self.methods], -1)


class Expert(NamedTuple):
    gate: Shard
    up: Shard
    down: Shard


class ExpertsMethod(Module, ABC):
    """down(silu(gate(x)) * up(x)) for rows that are sorted by expert. Rows may outnumber the counts."""

    takes_int8 = False

    def __init__(self, experts: Sequence[Expert]) -> None:
        super().__init__()
        self.dtype = experts[0].gate.weights.dtype
        self.gate_up = TensorList(self.load([(gate, up) for gate, up, _ in experts]))
        self.down = TensorList(self.load([(down,) for _, _, down in experts]))

    @abstractmethod
    def load(self, layers: Sequence[Sequence[Shard]]) -> Sequence[Tensor]:
        """The operands of one grouped product, from each expert's parts of it."""

    @abstractmethod
    def __call__(self, rows: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor: ...
