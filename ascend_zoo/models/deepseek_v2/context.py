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
    rows: slice  # the prefill tokens of the requests that own it
    slots: Tensor
    query_ends: list[int]
    key_ends: list[int]
    void: Tensor  # [rows, 1, 1]: true where a request has no context


def context_chunks(batch: Batch, lengths: HostLengths) -> list[Chunk]:
    """The host plans the cuts and the device finds the slots, each from its own copy of the lengths.

    The operator wants keys for every sequence, so a request without context brings one that is void.
    """
    bounds = np.array([0, *lengths.query_ends])[batch.num_decodes :]
    cached = np.array(lengths.kv_lengths[batch.num_decodes :]) - np.diff(bounds)
    if not cached.any():
        return []
    bounds, ends = bounds - bounds[0], cached.clip(1).cumsum()
    slots, void = locate(batch, int(ends[-1]), int(bounds[-1]))
    chunks = []
    for start in range(0, ends[-1], CHUNK):
        stop = min(start + CHUNK, ends[-1])
        first, last = ends.searchsorted([start, stop - 1], "right")
        rows = slice(int(bounds[first]), int(bounds[last + 1]))
        query_ends = bounds[first + 1 : last + 2] - rows.start
        key_ends = ends[first : last + 1].clip(max=stop) - start
        chunks.append(Chunk(rows, slots[start:stop], query_ends.tolist(), key_ends.tolist(), void[rows]))
    return chunks


def locate(batch: Batch, keys: int, queries: int) -> tuple[Tensor, Tensor]:
    """The slot of each cached token, and whether each prefill token's request has none."""
    bounds = torch.cat([batch.query_ends.new_zeros(1), batch.query_ends])[batch.num_decodes :].long()
    counts = bounds[1:] - bounds[:-1]
    cached = batch.kv_lengths[batch.num_decodes :] - counts
    owner, position = unpack(cached.clamp(min=1), keys)
    blocks = batch.block_table[owner + batch.num_decodes, position // BLOCK_SIZE].long()
    void = cached[unpack(counts, queries)[0]] == 0
    return blocks * BLOCK_SIZE + position % BLOCK_SIZE, void[:, None, None]


def unpack(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For runs of these lengths laid end to end: each element's run, and its place there."""
    ends, place = counts.cumsum(0), torch.arange(total, device=counts.device)
    owner = torch.searchsorted(ends, place, right=True)
    return owner, place - (ends - counts)[owner]
