"""The parity measure: a system's log-probability error, in units of the reference's own bf16 rounding.

Medians are compared, since one flipped expert moves a single token far in any sound bf16 run. So a fault
shows only if it touches most of the tokens measured: to judge sparse attention, measure those well past
index_topk on their own.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.support.reference import Reference

LIMIT = 2.5
FP8_AS_INT8_LIMIT = 6.0  # the reference keeps FP8's values, so turning them into int8 counts as error


@dataclass(frozen=True)
class Sample:
    """A sequence, and the log-probabilities that a system gave to its last len(logprobs) tokens."""

    tokens: Sequence[int]
    logprobs: Sequence[float]

    def __post_init__(self) -> None:
        if not 0 < len(self.logprobs) < len(self.tokens):
            raise ValueError(
                f"{len(self.logprobs)} log-probabilities for {len(self.tokens)} tokens: "
                "give at least one, and none for the first token"
            )


@dataclass(frozen=True)
class Parity:
    """Median absolute differences from the float32 reference: the system's, and the bf16 reference's."""

    error: float
    floor: float

    @property
    def score(self) -> float:
        if self.floor == 0:
            return math.inf if self.error else 0.0
        return self.error / self.floor

    def __str__(self) -> str:
        return f"parity {self.score:.2f} (median error {self.error:.5f}, bf16 floor {self.floor:.5f})"


def measure(reference: Reference, samples: Iterable[Sample]) -> Parity:
    """Pool the samples' tokens. One log-probability that is NaN or infinite makes the error infinite."""
    samples = list(samples)
    if not samples:
        raise ValueError("Parity needs at least one sample")
    given = torch.tensor([float(logprob) for sample in samples for logprob in sample.logprobs])
    exact, rounded = (
        torch.cat([_expected(reference, sample, dtype) for sample in samples])
        for dtype in (torch.float32, torch.bfloat16)
    )
    if not (exact.isfinite().all() and rounded.isfinite().all()):
        raise ValueError(f"The reference's own log-probabilities are not finite: check {reference.folder}")
    error = (given - exact).abs().quantile(0.5).item() if given.isfinite().all() else math.inf
    return Parity(error, (rounded - exact).abs().quantile(0.5).item())


def _expected(reference: Reference, sample: Sample, dtype: torch.dtype) -> Tensor:
    count = len(sample.logprobs)
    rows = reference.logprobs(sample.tokens[:-1], dtype)[-count:]
    return rows[torch.arange(count), torch.tensor(list(sample.tokens[-count:]))]
