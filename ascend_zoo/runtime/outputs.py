"""A step's result on its way to the host."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from ascend_zoo.runtime.types import Result, Scores

SPOILED = -1  # in place of a token sampled from logits that are not finite


@dataclass
class Pending:
    """The runner and the engine's output thread may both ask for it; only the first waits."""

    ids: list[str]
    samples: np.ndarray
    width: int
    record: np.ndarray  # as in step.Outputs
    synchronize: Callable[[], None] | None
    graph_rows: int = 0  # the padded batch size, or 0 for an eager step
    scores: Scores | None = None
    prompt_scores: dict[str, list[Scores]] = field(default_factory=dict)
    lock: Lock = field(default_factory=Lock)

    def wait(self) -> np.ndarray:
        with self.lock:
            if self.synchronize:
                self.synchronize()
                self.synchronize = None
        return self.record

    def computed(self, row: int) -> int:
        return int(self.wait()[row, 1])

    def drafts(self, row: int) -> list[int]:
        return self.wait()[row, 2 + self.width :].tolist() if self.samples[row] else []

    def result(self) -> Result:
        rows = self.wait()[: len(self.ids)].tolist()
        prompts = {
            name: Scores(*map(np.concatenate, zip(*parts, strict=True)))
            for name, parts in self.prompt_scores.items()
        }
        tokens: list[list[int]] = []
        spoiled = []
        for name, row, samples in zip(self.ids, rows, self.samples, strict=False):
            own = row[2 : 3 + row[0]]
            if failed := SPOILED in own or (name in prompts and not np.isfinite(prompts[name].values).all()):
                spoiled.append(name)
                prompts.pop(name, None)
            tokens.append(own if samples and not failed else [])
        return Result(self.ids, tokens, self.scores, prompts, spoiled)
