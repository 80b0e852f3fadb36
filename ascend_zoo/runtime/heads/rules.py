"""A request's token constraints, compiled once into arrays."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ascend_zoo.runtime.types import Sampling

# Finite, so that a grammar or allowed_token_ids (minus infinity) prevails when together they ban everything.
BAN = -1e30
NEVER = 2**62  # a sequence length that is never reached


@dataclass
class Rules:
    """logit_bias, min_tokens and bad_words all become edits.

    An edit adds a value to a logit when lo ≤ sequence length < hi and the last tokens equal its prefix.
    """

    edits: dict[int, np.ndarray]  # prefix length -> rows of (token, lo, hi, *prefix)
    values: dict[int, np.ndarray]  # prefix length -> what each of those edits adds
    allowed: np.ndarray | None  # packed as a grammar's mask: bit t % 32 of word t // 32
    penalized: bool

    @classmethod
    def of(cls, sampling: Sampling, prompt_length: int, vocab_size: int) -> "Rules | None":
        """None for a request that the sampler can serve without constraints.py."""
        edits: list[tuple[tuple[int, ...], float]]
        edits = [((token, 0, NEVER), value) for token, value in sampling.logit_bias.items()]
        if sampling.min_tokens:
            until = min(prompt_length + sampling.min_tokens, NEVER)
            edits += [((token, 0, until), BAN) for token in sampling.stop_tokens]
        for *prefix, last in sampling.bad_words:  # a bad word that begins in the prompt is not banned
            edits.append(((last, prompt_length + len(prefix), NEVER, *prefix), BAN))
        groups = defaultdict(list)
        for edit, value in edits:
            if edit[0] < vocab_size:  # a tokenizer may know tokens that the model cannot produce
                groups[len(edit) - 3].append((edit, value))

        allowed = None
        if sampling.allowed_tokens is not None:
            bits = np.zeros(-(-vocab_size // 32) * 32, bool)
            bits[list(sampling.allowed_tokens)] = True
            allowed = np.packbits(bits, bitorder="little").view(np.int32)

        penalties = sampling.repetition_penalty - 1, sampling.frequency_penalty, sampling.presence_penalty
        if not (groups or any(penalties)) and allowed is None and sampling.thinking_budget is None:
            return None
        return cls(
            {length: np.array([edit for edit, _ in group], np.int64) for length, group in groups.items()},
            {length: np.array([value for _, value in group], np.float32) for length, group in groups.items()},
            allowed,
            any(penalties),
        )
