"""The sequences of a parity run, and what an engine says of each of their tokens.

The engine's own continuations complete the sequences. Every later request follows one of them, so it costs
the reference nothing.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, NamedTuple

from ascend_zoo.gates.engine import Answer, Engine, EngineFailure, Request, Row, Traits

PAGE = 128  # the tokens in a page of the vendor's attention operators
LONGEST_ANSWER = 32
FEWEST = 12  # tokens, for a median to mean something


class Case(NamedTuple):
    tokens: list[int]
    prompt_length: int
    seed: int | None

    def request(self, start: int, *, scores_prompt: bool = False) -> Request:
        return Request(self.tokens[:start], len(self.tokens) - start, self.seed, scores_prompt)

    def shared_with(self, answer: Answer, start: int) -> int:
        """How many leading tokens this case and the answer have in common."""
        pairs = enumerate(zip(self.tokens[start:], answer.output, strict=True), start)
        return next((place for place, (own, given) in pairs if own != given), len(self.tokens))


class Observation(NamedTuple):
    case: int
    position: int  # the row predicts the token after this one
    phase: str
    request: int
    row: Row


def thresholds(config: dict[str, Any]) -> dict[str, int]:
    """The positions from which the model works differently. At twice index_topk it drops half its keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    found = {
        "2 x index_topk": 2 * config.get("index_topk", 0),
        "RoPE's original length": rope.get("original_max_position_embeddings"),
    }
    return {name: position for name, position in found.items() if position}


def text(length: int, vocabulary: int, generator: random.Random) -> list[int]:
    """Random phrases, half of them quoted from anywhere earlier.

    A trained model predicts a quotation by attending to its source, so a key that is wrongly dropped or
    placed shows. Over tokens that never repeat, its attention would have nothing to find.
    """
    tokens: list[int] = []
    while len(tokens) < length:
        size = generator.randint(3, 12)
        if len(tokens) > size and generator.random() < 0.5:
            start = generator.randrange(len(tokens) - size)
            tokens += tokens[start : start + size]
        else:
            tokens += generator.choices(range(min(vocabulary, 16384)), k=size)
    return tokens[:length]


def first_requests(config: dict[str, Any], traits: Traits, seed: int) -> list[Request]:
    """Unequal answers make the batch shrink through padded sizes. One decodes across a block's edge."""
    block, room = traits.block_size, traits.max_length - LONGEST_ANSWER - 1
    if room < PAGE + 1:
        raise ValueError(f"The gate needs a --max-model-len of at least {PAGE + LONGEST_ANSWER + 2}")
    shapes = [(1, 20), (4, 9), (40, 24), (PAGE - 1, 6), (PAGE, 12), (PAGE + 1, 8), (block - 10, 24)]
    shapes.append((2 * block + 14, LONGEST_ANSWER))  # with drafts, vLLM recomputes a hit's last block
    reachable = [position + PAGE for position in thresholds(config).values() if position < room]
    if max(reachable, default=0) > shapes[-1][0]:
        shapes.append((max(reachable), LONGEST_ANSWER))
    generator, requests = random.Random(seed), []
    for number, (length, wanted) in enumerate(shapes):
        sampled = generator.getrandbits(31) if length > 40 and number != 4 else None
        requests.append(
            Request(text(min(length, room), config["vocab_size"], generator), wanted, sampled, True)
        )
    return requests


@dataclass
class Run:
    engine: Engine
    cases: list[Case] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    greedy_choices: list[bool] = field(default_factory=list)  # whether each was the engine's own likeliest
    requests: int = 0

    def begin(self, requests: Sequence[Request]) -> None:
        for request, answer in zip(requests, self.ask(requests), strict=True):
            self.cases.append(Case(request.prompt + answer.output, len(request.prompt), request.seed))
            self.note(len(self.cases) - 1, request, answer, "decode")

    def repeat(self, cases: Sequence[Case]) -> None:
        longest = max(len(case.tokens) for case in cases)
        if longest > self.engine.traits.max_length:
            raise ValueError(
                f"The saved reference needs a --max-model-len of {longest}: raise it, or save another"
            )
        self.cases = list(cases)
        self.follow([(number, case.prompt_length) for number, case in enumerate(cases)], "decode")

    def hit_prefixes(self) -> None:
        """Each long prompt again, and again as a next turn that holds most of its answer."""
        starts = {
            (number, start)
            for number, case in enumerate(self.cases)
            for start in (case.prompt_length, max(case.prompt_length, len(case.tokens) - 12))
            if start > self.engine.traits.block_size
        }
        self.follow(sorted(starts), "prefix hits")

    def fill_batch(self) -> None:
        """Greedy requests alone, which have graphs of their own."""
        short = [
            (n, case.prompt_length) for n, case in enumerate(self.cases) if case.prompt_length < PAGE // 2
        ]
        self.follow(list(islice(cycle(short), max(self.engine.traits.seats, len(short)))), "full batch")

    def follow(self, starts: Sequence[tuple[int, int]], phase: str) -> None:
        """Continue each (case, start). An answer that leaves its case is put back on it.

        A sound engine leaves at a near tie. One that always leaves still yields enough tokens to fail.
        """
        for attempt in range(1 + FEWEST):
            fresh = phase == "decode" and not attempt
            requests = [self.cases[number].request(start, scores_prompt=fresh) for number, start in starts]
            answers = zip(starts, requests, self.ask(requests), strict=True)
            reached = [
                (number, self.note(number, request, answer, phase))
                for (number, _), request, answer in answers
            ]
            starts = [
                (number, end + 1) for number, end in reached if len(self.cases[number].tokens) - end > 6
            ]

    def ask(self, requests: Sequence[Request]) -> list[Answer]:
        answers = self.engine.generate(requests) if requests else []
        for request, answer in zip(requests, answers, strict=True):
            rows = request.wanted + (len(request.prompt) - 1) * request.scores_prompt
            if (len(answer.output), len(answer.rows)) != (request.wanted, rows):
                raise EngineFailure(
                    f"{len(answer.output)} tokens and {len(answer.rows)} scored positions came back, "
                    f"not {request.wanted} and {rows}"
                )
        return answers

    def note(self, number: int, request: Request, answer: Answer, phase: str) -> int:
        """Keep the rows whose context is the case's. Returns how many tokens the two share."""
        start, case = len(request.prompt), self.cases[number]
        shared, self.requests = case.shared_with(answer, start), self.requests + 1
        for position, row in enumerate(answer.rows, len(case.tokens) - 1 - len(answer.rows)):
            if position < shared:
                own_phase = "prefill" if phase == "decode" and position < start else phase
                self.observations.append(Observation(number, position, own_phase, self.requests, row))
        if request.seed is None:
            chosen = zip(answer.output, answer.rows[-request.wanted :], strict=True)
            self.greedy_choices += [row.get(token) == max(row.values()) for token, row in chosen]
        return shared
