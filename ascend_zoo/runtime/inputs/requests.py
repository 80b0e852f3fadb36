"""The running requests. Each has a seat: a row in host tables, and in the device's record of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.runtime.cache.kv_cache import blocks_for
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.heads.rules import Rules
from ascend_zoo.runtime.outputs import Pending
from ascend_zoo.runtime.types import Arrival, Options, Sampling, Scores, Work

NO_DRAFT = -1  # equals no sampled token, so it is always rejected
NO_ADAPTER = -1


@dataclass
class Request:
    seat: int
    tokens: np.ndarray  # those that it arrived with; later ones are on the device only
    prompt_length: int
    sampling: Sampling
    rules: Rules | None
    speculated: bool = False  # once drafts were tested, only the device knows how many tokens are cached
    latest: tuple[Pending, int] | None = None  # its last step, and its row there
    prompt_scores: list[Scores] = field(default_factory=list)


class Requests:
    def __init__(self, options: Options, vocabulary: int, device: Device, block_size: int) -> None:
        self.options, self.vocabulary, self.device = options, vocabulary, device
        self.by_id: dict[str, Request] = {}
        self.free = list(reversed(range(options.max_requests)))
        self.padding_seat = options.max_requests
        seats = options.max_requests + 1
        self.pages = block_size // BLOCK_SIZE  # the operators' blocks in each of the scheduler's
        self.capacity = np.zeros(seats, np.int64)  # the tokens that its blocks hold
        self.seed, self.top_k = np.zeros(seats, np.int64), np.ones(seats, np.int64)
        self.knobs = np.ones((seats, 4), np.float32)  # temperature, top_p, min_p, repetition penalty
        self.adapter_slot = np.full(seats, NO_ADAPTER)
        self.random = np.random.default_rng(options.seed)  # alike on all ranks, which must sample alike
        # On the device: each seat's pages, its tokens followed by its drafts, and how many are cached.
        columns = blocks_for(options.positions, block_size) * self.pages
        self.block_table = torch.zeros(seats, columns, dtype=torch.int32, device=device.torch)
        self.history = torch.zeros(seats, options.positions, dtype=torch.int32, device=device.torch)
        self.computed = torch.zeros(seats, dtype=torch.int64, device=device.torch)

    def remove(self, request_id: str) -> None:
        """The scheduler also reports requests that ended before they ever ran."""
        if request := self.by_id.pop(request_id, None):
            self.free.append(request.seat)

    def add(self, arrival: Arrival) -> None:
        self.remove(arrival.id)
        seat, sampling = self.free.pop(), arrival.sampling
        tokens = np.array([*arrival.tokens, *[NO_DRAFT] * self.options.drafts], np.int32)
        self.device.upload(tokens, self.history[seat, : len(tokens)])
        rules = Rules.of(sampling, arrival.prompt_length, self.vocabulary)
        known = tokens[: len(arrival.tokens)]
        self.by_id[arrival.id] = Request(seat, known, arrival.prompt_length, sampling, rules)
        self.block_table[seat].zero_()
        self.capacity[seat] = 0
        random = self.random if sampling.seed is None else np.random.default_rng(sampling.seed % 2**64)
        self.seed[seat] = random.integers(2**32)
        self.top_k[seat] = sampling.top_k if 0 < sampling.top_k < self.vocabulary else self.vocabulary
        self.knobs[seat] = sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty

    def extend(self, work: Sequence[Work]) -> None:
        """Send only the new blocks, so that a step's cost does not grow with its context."""
        entries = []
        for item in work:
            if item.new_blocks and (blocks := item.new_blocks[0]):
                seat = self.by_id[item.id].seat
                pages = (np.array(blocks)[:, None] * self.pages + np.arange(self.pages)).ravel()
                first = seat * self.block_table.shape[1] + self.capacity[seat] // BLOCK_SIZE
                entries.append(np.array([np.arange(first, first + len(pages)), pages], np.int32))
                self.capacity[seat] += len(pages) * BLOCK_SIZE
        if entries:
            places, numbers = self.device.upload(np.hstack(entries))
            self.block_table.view(-1)[places] = numbers

    def append(self, seats: Tensor, samples: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Record new tokens [B, n], except for an unfinished prefill, whose next tokens are its prompt's."""
        where = seats[:, None], positions
        self.history[where] = torch.where(samples[:, None], tokens.int(), self.history[where])
