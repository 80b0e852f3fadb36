"""Log-probabilities of sampled and of prompt tokens. They are computed after the graph, on request."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.inputs.staging import Plan
from ascend_zoo.runtime.types import Logprobs, Options


class LogprobsComputer:
    """The arrays that it returns are still being copied to the host. Read them after `Pending.wait`."""

    def __init__(self, options: Options, device: Device, compute_logits: Callable[..., Tensor]) -> None:
        self.device, self.compute_logits = device, compute_logits
        self.normalizes = options.logprobs_mode.endswith("logprobs")
        # Prompts are scored this many tokens at a time, to stay within the sampler's measured peak memory.
        self.chunk = max(options.max_requests * options.decode_query_len, 64)

    def score(self, logits: Tensor, chosen: Tensor, top: int, named: Tensor | None = None) -> Logprobs:
        """Score `chosen` [R] and the `top` likeliest tokens. Ids ≥ 0 in `named` [R, top] replace those."""
        others = logits.topk(top).indices if top else chosen.new_empty(len(chosen), 0)
        if named is not None:
            others = torch.where(named < 0, others, named)
        tokens = torch.cat([chosen[:, None], others], 1)
        ranks = (logits >= logits.gather(1, tokens[:, :1])).sum(1)
        values = (logits.log_softmax(-1) if self.normalizes else logits).gather(1, tokens)
        return Logprobs(*map(self.device.download, (tokens.int(), values, ranks)))

    def score_sampled(self, plan: Plan, logits: Tensor, sampled: Tensor) -> Logprobs | None:
        """`logits` is [B, W, V] and `sampled` is [B, W]. Either may have further rows of padding."""
        asked = [request.sampling for request in plan.requests]
        tops = [params.logprobs for params in compress(asked, plan.samples) if params.logprobs is not None]
        if not tops:
            return None
        named = None
        if any(params.logprob_tokens for params in asked):
            table = np.full((len(asked), max(tops)), -1)
            for row, params in zip(table, asked, strict=True):
                row[: len(params.logprob_tokens)] = params.logprob_tokens[: len(row)]
            named = self.device.upload(table.repeat(sampled.shape[1], 0))
        rows = len(asked)
        return self.score(logits[:rows].flatten(0, 1), sampled[:rows].flatten(), max(tops), named)

    def score_prompts(self, plan: Plan, hidden: Tensor) -> dict[str, list[Logprobs]]:
        """Score this step's part of each prompt. Returns all the parts of those that are now complete."""
        complete = {}
        for row, request in enumerate(plan.requests):
            top, start = request.sampling.prompt_logprobs, plan.start[row]
            if top is None or len(request.tokens) > request.prompt_length or start >= request.prompt_length:
                continue
            next_ids = request.tokens[start + 1 : start + 1 + plan.count[row]].astype(np.int64)
            first = int(plan.count[:row].sum())
            for offset in range(0, len(next_ids), self.chunk):
                chosen = self.device.upload(next_ids[offset : offset + self.chunk])
                rows = slice(first + offset, first + offset + len(chosen))
                logits = self.compute_logits(hidden[rows], rows).float()
                request.prompt_logprobs.append(self.score(logits, chosen, top))
            if plan.samples[row] and request.prompt_logprobs:
                complete[plan.ids[row]] = request.prompt_logprobs.copy()
                request.prompt_logprobs.clear()
        return complete
