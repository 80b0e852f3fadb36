"""The cached tokens that a step's prefills attend to, laid end to end and cut into chunks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers import Batch
from ascend_zoo.layers.batch import HostLengths

CHUNK = 4096  # cached tokens expanded at a time, however many requests they belong to


class Chunk(NamedTuple):
    rows: slice  # the prefill tokens of the requests that have context in this chunk
    slots: Tensor
    query_ends: list[int]
    key_ends: list[int]
    empty: Tensor  # [rows, 1, 1]: true where a request has no context


def context_chunks(batch: Batch, lengths: HostLengths) -> list[Chunk]:
    """The host plans the cuts and the device finds the slots, each from its own copy of the lengths.

    The operator needs keys for every sequence, so a request without context gets one masked dummy key.
    """
    bounds = np.array([0, *lengths.query_ends])[batch.num_decodes :]
    cached = np.array(lengths.kv_lengths[batch.num_decodes :]) - np.diff(bounds)
    if not cached.any():
        return []
    bounds, ends = bounds - bounds[0], cached.clip(1).cumsum()
    slots, empty = locate(batch, int(ends[-1]), int(bounds[-1]))
    chunks = []
    for start in range(0, ends[-1], CHUNK):
        stop = min(start + CHUNK, ends[-1])
        first, last = ends.searchsorted([start, stop - 1], "right")
        rows = slice(int(bounds[first]), int(bounds[last + 1]))
        query_ends = bounds[first + 1 : last + 2] - rows.start
        key_ends = ends[first : last + 1].clip(max=stop) - start
        chunks.append(Chunk(rows, slots[start:stop], query_ends.tolist(), key_ends.tolist(), empty[rows]))
    return chunks


def locate(batch: Batch, keys: int, queries: int) -> tuple[Tensor, Tensor]:
    """The slot of each cached token, and for each prefill token whether its request has no context."""
    bounds = torch.cat([batch.query_ends.new_zeros(1), batch.query_ends])[batch.num_decodes :].long()
    counts = bounds[1:] - bounds[:-1]
    cached = batch.kv_lengths[batch.num_decodes :] - counts
    token_to_req, position = unpack(cached.clamp(min=1), keys)
    blocks = batch.block_table[token_to_req + batch.num_decodes, position // BLOCK_SIZE].long()
    empty = cached[unpack(counts, queries)[0]] == 0
    return blocks * BLOCK_SIZE + position % BLOCK_SIZE, empty[:, None, None]


def unpack(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For requests of these lengths laid end to end: each token's request, and its position in it."""
    ends, index = counts.cumsum(0), torch.arange(total, device=counts.device)
    token_to_req = torch.searchsorted(ends, index, right=True)
    return token_to_req, index - (ends - counts)[token_to_req]
