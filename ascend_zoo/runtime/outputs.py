"""A step's results, on the device and on their way to the host."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.runtime.types import Logprobs, Result


class Sampled(NamedTuple):
    """What a step decided for B requests with k drafts each: int64 tensors, or their numpy copies."""

    num_accepted: Any  # [B, 1]: the drafts that stand
    num_computed_tokens: Any  # [B, 1]
    token_ids: Any  # [B, 1 + k]: the choice after the last certain token, and after each draft
    has_nan: Any  # [B, 1 + k]: 1 where that choice came from values that are not finite
    draft_token_ids: Any  # [B, k]: for the next step

    @staticmethod
    def widths(decode_query_len: int) -> list[int]:
        return [1, 1, decode_query_len, decode_query_len, decode_query_len - 1]

    def pack(self) -> Tensor:
        """Side by side, so that one copy takes them to the host."""
        return torch.cat([part for part in self if part is not None], 1)

    @classmethod
    def unpack(cls, packed: Tensor | np.ndarray, decode_query_len: int) -> "Sampled":
        edges = pairwise([0, *accumulate(cls.widths(decode_query_len))])
        return cls(*(packed[:, start:end] for start, end in edges))


class StepOutput(NamedTuple):
    hidden: Tensor  # [T, hidden]
    packed: Tensor  # a `Sampled`. A pipeline stage before the last has none, and leaves it empty


@dataclass
class Pending:
    """Results whose copy may be under way. The runner and vLLM's output thread may both ask for them."""

    ids: list[str]
    samples: np.ndarray  # false for a request whose prefill is unfinished
    sampled: Sampled  # read it through `wait`
    synchronize: Callable[[], None] | None
    graph_rows: int = 0  # the padded batch size, or 0 for an eager step
    logprobs: Logprobs | None = None
    prompt_logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    lock: Lock = field(default_factory=Lock)

    def wait(self) -> Sampled:
        with self.lock:
            if self.synchronize:
                self.synchronize()
                self.synchronize = None
        return self.sampled

    def result(self) -> Result:
        sampled = self.wait()
        prompts = {
            name: Logprobs(*map(np.concatenate, zip(*parts, strict=True)))
            for name, parts in self.prompt_logprobs.items()
        }
        rows = (part.tolist() for part in (sampled.num_accepted, sampled.token_ids, sampled.has_nan))
        result = Result(self.ids, [], self.logprobs, prompts, [])
        for name, samples, (accepted,), tokens, nans in zip(self.ids, self.samples, *rows, strict=False):
            bad_prompt = name in prompts and not np.isfinite(prompts[name].values).all()
            if has_nan := bad_prompt or any(nans[: 1 + accepted]):
                result.has_nan.append(name)
                prompts.pop(name, None)
            result.tokens.append(tokens[: 1 + accepted] if samples and not has_nan else [])
        return result
