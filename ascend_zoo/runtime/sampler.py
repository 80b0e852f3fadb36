"""Picks tokens on the device, with fixed shapes, inside the step's graph.

A random choice is the argmax of logits plus Gumbel noise, and the noise is a hash of seed, position and
token. So a seeded request gets the same tokens in any batch, after preemption, and with or without drafts.
"""

import torch
from torch import Tensor

from ascend_zoo.runtime.inputs import Inputs
from ascend_zoo.runtime.types import Options


def scramble(x: Tensor) -> Tensor:
    """A 32-bit hash of 32-bit values. The factors are below 2³¹, so int64 never overflows."""
    for factor in (0x21F0AAAD, 0x735A2D97):
        x = ((x ^ (x >> 15)) * factor) & 0xFFFFFFFF
    return x ^ (x >> 15)


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """[B, 1, 1], [B, W, 1] and [B, W, V] integers to noise [B, W, V]."""
    keys = scramble(seeds ^ scramble(positions))
    uniform = (scramble((tokens * 0x3C6EF35F + keys) & 0xFFFFFFFF).float() + 0.5) * 2.0**-32
    # The largest noise comes from near 0, where float32 is finest.
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


class Sampler:
    """Logits are [B, W, V]: for each request, one row for its last token and one for each draft."""

    def __init__(self, options: Options, vocabulary: int, device: torch.device) -> None:
        shape = (options.max_requests, options.width, vocabulary)
        # Written before the step by constraints.py, and neutral for rows that need none.
        self.bias = torch.zeros(shape, device=device)
        self.seen = torch.zeros(shape, dtype=torch.bool, device=device)
        self.penalty = torch.zeros(shape, device=device)
        self.reported = torch.empty(shape, device=device)  # the logits that log-probabilities come from
        self.reports_processed = options.logprobs_mode.startswith("processed")

    def greedy(self, logits: Tensor) -> Tensor:
        """For steps in which no request has a temperature or a constraint."""
        self.reported[: len(logits)] = logits
        return logits.argmax(-1)

    def sample(self, logits: Tensor, inputs: Inputs, positions: Tensor) -> Tensor:
        """vLLM's order: bias and bans, penalties, temperature, min-p, top-k, top-p. Tokens [B, W]."""
        rows = len(logits)
        temperature, top_p, min_p, repetition = inputs.knobs[..., None, None]
        x = logits + self.bias[:rows]
        x = torch.where(self.seen[:rows], torch.where(x > 0, x / repetition, x * repetition), x)
        x = (x - self.penalty[:rows]) / torch.where(temperature > 0, temperature, 1)

        x, tokens = x.sort(dim=-1, descending=True, stable=True)
        rank = torch.arange(x.shape[-1], device=x.device)
        x = x.masked_fill((rank >= inputs.top_k[:, None, None]) | (x < x[..., :1] + min_p.log()), -torch.inf)
        probabilities = x.softmax(-1)
        beyond_top_p = (probabilities.cumsum(-1) - probabilities >= top_p) & (top_p < 1) & (rank > 0)
        x = x.masked_fill(beyond_top_p, -torch.inf)

        if self.reports_processed:
            self.reported[:rows].scatter_(-1, tokens, x)
        else:
            self.reported[:rows] = logits
        noisy = x + gumbel(inputs.seed[:, None, None], positions[..., None], tokens)
        choice = torch.where(temperature > 0, noisy.argmax(-1, keepdim=True), 0)
        return tokens.gather(-1, choice)[..., 0]
