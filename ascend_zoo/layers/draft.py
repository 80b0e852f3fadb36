"""A draft model: a small network that guesses token t + 2 from the target's state at t and token t + 1."""

from collections.abc import Callable

from torch import Tensor

from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch


class Draft(Layer):
    head: Callable[..., Tensor]  # a `Vocabulary.logits`, or the target's `compute_logits`
    aux_hidden_state_layers: tuple[int, ...] = ()  # the target's layers that it reads, in place of the last

    def adapt(self, features: Tensor) -> Tensor:
        """The target's features as this draft's first states."""
        return features

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The head's input, and the states that the next depth takes. Both [T, hidden]."""
        raise NotImplementedError

    def compute_logits(self, hidden: Tensor, captured: bool = False) -> Tensor:
        return self.head(hidden, captured=captured)

    def guess(self, hidden: Tensor, captured: bool) -> Tensor:
        """The likeliest token of each row, as an id of the target's vocabulary."""
        return self.compute_logits(hidden, captured).argmax(-1)
