"""The dense attention twin's MLA forms: absorbed over a paged cache, or over unpaged, expanded keys."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ascend_zoo.kernels.host.attention.cache import causal_chunks, load, sequences
from ascend_zoo.kernels.host.checks import HALF, documented, implemented, operand, paged
from ascend_zoo.kernels.limits import LATENT_SIZE, MLA_HEADS, ROPE_SIZE


def check_absorbed(
    query: Tensor, key: Tensor, kv_heads: int, block_size: int, query_ends: Sequence[int], causal: bool
) -> None:
    heads = operand("query", query, (None, None, LATENT_SIZE), *HALF).shape[1]
    documented(heads in MLA_HEADS and kv_heads == 1, "one key head must serve 1, 2, 4 … 128 heads")
    paged("key", key, (LATENT_SIZE,), query.dtype)
    documented(key.shape[1] == block_size, "block_size must be key's")
    longest = max(end - start for start, end in pairwise([0, *query_ends]))
    implemented(longest <= 16, "a sequence must have at most 16 queries")
    documented(causal == (longest > 1), "sparse_mode must be 0 for one query a sequence, and 3 for more")


def check_packed(query: Tensor, key: Tensor, kv_heads: int) -> None:
    heads = operand("query", query, (None, None, 128), *HALF).shape[1]
    implemented(kv_heads == heads, "each head must have its own keys")
    operand("key", key, (None, heads, 128), query.dtype)


def check_rotary(query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None) -> None:
    operand("query_rope", query_rope, (*query.shape[:2], ROPE_SIZE), query.dtype)
    operand("key_rope", key_rope, (*key.shape[:2], ROPE_SIZE), query.dtype)


def _packed(query_ends: Sequence[int], key_ends: Sequence[int]) -> Iterator[tuple[range, slice]]:
    for rows, keys in zip(pairwise([0, *query_ends]), pairwise([0, *key_ends]), strict=True):
        implemented(rows[0] < rows[1] and keys[0] < keys[1], "each sequence must have queries and keys")
        yield range(*rows), slice(*keys)


def attend(
    query: Tensor,
    keys: tuple[Tensor, Tensor, Tensor],
    block_table: Tensor | None,
    query_ends: Sequence[int],
    kv_lengths: Sequence[int],
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output and its log-sum-exp. `query` ends in its rotary part; `keys` is (k, k_rope, v)."""
    parts: Iterator[tuple[range, list[Tensor]]]
    if block_table is None:
        documented(
            (query_ends[-1], kv_lengths[-1]) == (len(query), len(keys[0])),
            "the last cumulative lengths must be the numbers of queries and keys",
        )
        spans = _packed(query_ends, kv_lengths)
        parts = ((rows, [x[span].float().transpose(0, 1) for x in keys]) for rows, span in spans)
    else:
        pages = sequences(keys[0], block_table, query_ends, kv_lengths, len(query))
        parts = ((rows, [load(x, slots) for x in keys]) for rows, slots in pages)
    tokens, heads, size = query.shape
    out = query.new_empty(tokens, heads, size - ROPE_SIZE)
    lse = query.new_empty(tokens, heads, 1, dtype=torch.float32)
    for rows, (k, k_rope, v) in parts:
        k, length = torch.cat([k, k_rope], -1), k.shape[-2]
        documented(not causal or len(rows) <= length, "a causal sequence must have a key for each query")
        whole = [(slice(rows.start, rows.stop), query.new_ones(1, length, dtype=torch.bool))]
        for chunk, visible in causal_chunks(rows, length, heads, query.device) if causal else whole:
            seen = visible.shape[1]
            scores = query[chunk].float().transpose(0, 1) @ k[..., :seen, :].mT * scale
            scores.masked_fill_(~visible, -torch.inf)
            out[chunk] = (scores.softmax(-1) @ v[..., :seen, :]).transpose(0, 1)
            lse[chunk] = scores.logsumexp(-1, keepdim=True).transpose(0, 1)
    return out, lse
