"""A draft model: a small network that guesses token t + 2 from the target's state at t and token t + 1."""

from collections.abc import Callable

from torch import Tensor

from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch


class Draft(Layer):
    head: Callable[..., Tensor]  # a `Vocabulary.logits`, or the target's `compute_logits`
    aux_hidden_state_layers: tuple[int, ...] = ()  # target layers to read instead of the final hidden state

    def adapt(self, features: Tensor) -> Tensor:
        """Convert the target's hidden states to the `states` of the first draft pass."""
        return features

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The head's input, and the `states` for the next draft pass. Both are [T, hidden]."""
        raise NotImplementedError

    def compute_logits(self, hidden: Tensor, captured: bool = False) -> Tensor:
        return self.head(hidden, captured=captured)

    def propose(self, hidden: Tensor, captured: bool) -> Tensor:
        """The likeliest token of each row, as an id of the target's vocabulary."""
        return self.compute_logits(hidden, captured).argmax(-1)
