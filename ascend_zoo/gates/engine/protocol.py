"""All that a gate knows of the engine that it judges."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

TOP = 16  # an engine reports its likeliest so many tokens at each position
Row = dict[int, float]  # their log-probabilities, and that of the token which followed


class EngineFailure(Exception):
    """The engine broke on a valid request."""


@dataclass(frozen=True)
class Traits:
    max_length: int
    block_size: int  # of the prefix cache
    max_num_seqs: int  # requests in a full batch
    prefix_caching: bool
    device: str
    fp8_weights: str = "int8"
    speculation: Any = None  # the method
    overrides: dict[str, Any] = field(default_factory=dict)  # of config.json
    int8_caches: list[str] = field(default_factory=list)  # of sparse attention: "latents", "keys"
    replicas: int = 1  # of data parallelism


class Request(NamedTuple):
    prompt: list[int]
    wanted: int  # exactly so many tokens are generated
    seed: int | None  # None is greedy, and a number samples at temperature 1
    scores_prompt: bool  # then it also does not read the prefix cache
    replica: int | None = None  # None leaves the choice to the engine


class Answer(NamedTuple):
    output: list[int]
    rows: list[Row]  # the last is the last output token's


class Counters(NamedTuple):
    prefix_hits: int  # tokens
    drafts: int  # steps that tested some
    accepted: list[int]  # of those steps, how many accepted each draft position


# By position: the residual stream's every n-th channel after each layer's attention, and after its MLP.
Trace = dict[int, list[list[float]]]


class Engine(Protocol):
    @property
    def traits(self) -> Traits: ...

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """All at once, so that they share batches."""

    def counters(self) -> Counters:
        """Totals since the engine started."""

    def trace(self, request: Request, first: int, stride: int) -> tuple[Answer, Trace] | None:
        """One request alone and without graphs, from position `first` on. None if the engine cannot."""
