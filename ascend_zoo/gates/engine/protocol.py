"""The interface between a gate and the engine under test."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

TOP = 16  # the number of top logprobs requested at each position
Row = dict[int, float]  # token id -> logprob, for the TOP tokens and the actual next token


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
    replicas: int = 1  # the number of DP ranks


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int  # the exact number of tokens to generate
    seed: int | None  # None is greedy, and a number samples at temperature 1
    prompt_logprobs: bool  # asks for prompt logprobs, which also bypasses the prefix cache
    dp_rank: int | None = None  # the DP rank; None leaves the choice to the engine


class Answer(NamedTuple):
    output: list[int]
    rows: list[Row]  # one for each scored prompt token, then one for each output token


class Counters(NamedTuple):
    prefix_hits: int  # tokens
    drafts: int  # steps that verified draft tokens
    accepted: list[int]  # of those steps, how many accepted each draft position


# By position: the residual stream's every n-th channel after each layer's attention, and after its MLP.
Trace = dict[int, list[list[float]]]


class Engine(Protocol):
    @property
    def traits(self) -> Traits: ...

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """Submit the requests together, so that they share batches."""

    def counters(self) -> Counters:
        """Totals since the engine started."""

    def trace(self, request: Request, first: int, stride: int) -> tuple[Answer, Trace] | None:
        """Run one request eagerly, recording from position `first` on. None if the engine cannot trace."""
