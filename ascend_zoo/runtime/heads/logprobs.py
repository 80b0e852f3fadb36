"""Log-probabilities of sampled and of prompt tokens. They follow the graph, and only when asked for."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.inputs.staging import Plan
from ascend_zoo.runtime.types import Logprobs, Options


class LogprobsComputer:
    """Its results are copies in flight, to be read after the step's wait."""

    def __init__(self, options: Options, device: Device, compute_logits: Callable[..., Tensor]) -> None:
        self.device, self.compute_logits = device, compute_logits
        self.normalizes = options.logprobs_mode.endswith("logprobs")
        self.chunk = max(
            options.max_requests * options.decode_query_len, 64
        )  # within the sampler's measured peak

    def score(self, logits: Tensor, chosen: Tensor, top: int, named: Tensor | None = None) -> Logprobs:
        """Logits [R, V]. Where `named` [R, top] is not negative, it replaces the likeliest tokens."""
        others = logits.topk(top).indices if top else chosen.new_empty(len(chosen), 0)
        if named is not None:
            others = torch.where(named < 0, others, named)
        tokens = torch.cat([chosen[:, None], others], 1)
        ranks = (logits >= logits.gather(1, tokens[:, :1])).sum(1)
        values = (logits.log_softmax(-1) if self.normalizes else logits).gather(1, tokens)
        return Logprobs(*map(self.device.download, (tokens.int(), values, ranks)))

    def score_sampled(self, plan: Plan, logits: Tensor, sampled: Tensor) -> Logprobs | None:
        """Logits [≥ B, W, V] and tokens [≥ B, W]."""
        asked = [request.sampling for request in plan.requests]
        tops = [own.logprobs for own in compress(asked, plan.samples) if own.logprobs is not None]
        if not tops:
            return None
        named = None
        if any(own.logprob_tokens for own in asked):
            table = np.full((len(asked), max(tops)), -1)
            for row, own in zip(table, asked, strict=True):
                row[: len(own.logprob_tokens)] = own.logprob_tokens[: len(row)]
            named = self.device.upload(table.repeat(sampled.shape[1], 0))
        return self.score(
            logits[: len(asked)].flatten(0, 1), sampled[: len(asked)].flatten(), max(tops), named
        )

    def score_prompts(self, plan: Plan, hidden: Tensor) -> dict[str, list[Logprobs]]:
        """Score this step's part of each prompt. Returns all the parts of those that are now complete."""
        complete = {}
        for row, request in enumerate(plan.requests):
            top, start = request.sampling.prompt_logprobs, plan.start[row]
            if top is None or len(request.tokens) > request.prompt_length or start >= request.prompt_length:
                continue
            following = request.tokens[start + 1 : start + 1 + plan.count[row]].astype(np.int64)
            first = int(plan.count[:row].sum())
            for offset in range(0, len(following), self.chunk):
                chosen = self.device.upload(following[offset : offset + self.chunk])
                rows = slice(first + offset, first + offset + len(chosen))
                logits = self.compute_logits(hidden[rows], rows).float()
                request.prompt_logprobs.append(self.score(logits, chosen, top))
            if plan.samples[row] and request.prompt_logprobs:
                complete[plan.ids[row]], request.prompt_logprobs = request.prompt_logprobs, []
        return complete
