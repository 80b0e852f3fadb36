"""A table with a row for each token: the embedding, and the output head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint.weights import Weights, fill
from ascend_zoo.layers.base import Layer


class Vocabulary(Layer):
    """Ranks split the rows evenly; the last rank's are padded."""

    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__()
        self.tokens, self.hidden = tokens, hidden

    def load(self, weights: Weights) -> None:
        self.ranks = weights.mesh.tp
        count = -(-self.tokens // self.ranks.size)
        self.first = self.ranks.rank * count
        mine = slice(self.first, min(self.first + count, self.tokens))
        rows = weights.read("weight", self.tokens, self.hidden, index=(mine, slice(0, self.hidden)))
        self.weight = weights.empty(count, self.hidden, dtype=weights.dtype)
        fill(self.weight[: len(rows)], rows)

    def or_stored(self, weights: Weights, *, guess: bool) -> "Vocabulary":
        """For a draft: its own table if the checkpoint stores one, else this one, the target's."""
        if not weights.holds("weight", guess=guess):
            return self
        own = Vocabulary(self.tokens, self.hidden)
        own.load(weights)
        return own

    def forward(self, tokens: Tensor) -> Tensor:
        """[T] ids to [T, hidden]."""
        if self.ranks.size == 1:
            return F.embedding(tokens, self.weight)
        rows = (tokens - self.first).clamp(0, len(self.weight) - 1)
        mine = (rows + self.first == tokens)[:, None]
        return self.ranks.all_reduce(torch.where(mine, F.embedding(rows, self.weight), 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """[T, hidden] to [T, tokens]."""
        return self.ranks.gather_columns(kernels.linear(hidden, self.weight, None), self.tokens)
