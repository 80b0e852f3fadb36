"""Faster dense attention on a CPU. It batches decodes, and computes their cache indices once a step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_zoo.kernels.host.attention.cache import spans
from ascend_zoo.kernels.host.checks import check_mask
from ascend_zoo.kernels.host.tuned import Prepared, scratch

# A sequence with more queries and more keys than these two is a prefill, and is computed by itself.
_DECODE_QUERIES, _DECODE_KEYS = 8, 64
_PREFILL_QUERIES = 128  # a prefill takes this many queries at a time, so that few masked scores are computed
_GROUP_KEYS = 1 << 12  # the most keys that a group of several decodes gathers


class Layout(NamedTuple):
    cache: torch.Size  # [blocks, block size, key heads * D], or NZ's five dimensions
    dtype: torch.dtype
    kv_heads: int
    queries_per_kv: int


class Group(NamedTuple):
    """B decodes of Q queries each. Each is padded with its own last key, as unwritten slots may hold NaN."""

    rows: Tensor  # [B, Q]
    q: Tensor  # scratch: [B, key heads, Q * queries_per_kv, D]
    attend: Callable[[Tensor, Tensor, float], None]  # takes keys, values and scale, and overwrites q


class Plan(NamedTuple):
    decodes: list[Group]
    prefills: list[tuple[slice, Tensor]]  # each one's query rows, and the `_cache_rows` of its keys


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Any = None,
    actual_seq_lengths: Sequence[int] = (),
    actual_seq_lengths_kv: Sequence[int] = (),
    block_table: Any = None,
    query_rope: Tensor | None = None,
    scale: float = 1.0,
    num_key_value_heads: int = 0,
    **_: Any,
) -> Prepared | None:
    if query_rope is not None or key.dtype == torch.int8:
        return None
    check_mask(atten_mask)
    tokens, heads, size = query.shape
    kv_heads = num_key_value_heads or heads
    queries_per_kv, row_size = heads // kv_heads, min(size, key.shape[-1])
    keys, values = key.view(-1, row_size), value.view(-1, row_size)
    table, ends = block_table.numpy(), tuple(actual_seq_lengths)
    out, layout = torch.empty_like(query), Layout(key.shape, key.dtype, kv_heads, queries_per_kv)
    # The queries that share a key head are one matrix.
    q, y = (each.view(tokens, kv_heads, queries_per_kv, size) for each in (query, out))

    def run() -> None:
        plan = _plan(table.tobytes(), ends, tuple(actual_seq_lengths_kv), tokens, layout)
        for group in plan.decodes:
            if group.rows.shape[0] == tokens:  # the usual step, which needs no reordering
                group.q.copy_(q)
                group.attend(keys, values, scale)
                y.copy_(group.q)
                return
            queries = q[group.rows].transpose(1, 2)
            group.q.view(queries.shape).copy_(queries)
            group.attend(keys, values, scale)
            y[group.rows] = group.q.view(queries.shape).transpose(1, 2).to(out.dtype)
        for rows, indices in plan.prefills:
            wide = (each.index_select(0, indices).float() for each in (keys, values))
            k, v = (each.view(1, kv_heads, -1, size) for each in wide)
            _causal(q[rows].transpose(0, 1), k, v, y[rows].transpose(0, 1), scale)

    return Prepared((out, out.new_empty(0, dtype=torch.float32)), run)


def _causal(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
    """q and out [key heads, Q, queries_per_kv, D] are the last tokens of k and v [1, key heads, L, D]."""
    (_, tokens, queries_per_kv, _), length = q.shape, k.shape[2]
    step, seen = min(_PREFILL_QUERIES, tokens), length - tokens
    # Each chunk's mask is a bottom right corner of this one.
    mask = k.new_zeros(step * queries_per_kv, length)
    mask[:, -step:] = _mask(np.tri(step, dtype=bool), queries_per_kv)
    for chunk, target in zip(q.split(step, 1), out.split(step, 1), strict=True):
        seen += chunk.shape[1]
        wide = chunk.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)
        operands = wide[None], k[:, :, :seen], v[:, :, :seen], mask[-wide.shape[1] :, -seen:]
        target.copy_(functional.scaled_dot_product_attention(*operands, scale=scale).view(chunk.shape))


@lru_cache(maxsize=1)
def _plan(table: bytes, ends: Sequence[int], lengths: Sequence[int], tokens: int, layout: Layout) -> Plan:
    """Sort a step's sequences into prefills and groups of decodes. It is cached for the next layers."""
    cache = layout.cache
    block_table = np.frombuffer(table, np.int32).reshape(len(ends), -1)
    plan, buckets = Plan([], []), defaultdict(list)
    for rows, length, blocks in spans(block_table.tolist(), (cache[0], cache[-2]), ends, lengths, tokens):
        slots = (np.array(blocks)[:, None] * cache[-2] + np.arange(cache[-2])).ravel()[:length]
        if len(rows) > _DECODE_QUERIES and length > _DECODE_KEYS:
            plan.prefills.append((slice(rows.start, rows.stop), _cache_rows(slots, layout)))
        else:
            # Lengths within a factor of two go together, as do all short ones.
            buckets[len(rows), 1 << max(length - 1, 255).bit_length()].append((rows, slots))
    for (_, longest), members in buckets.items():
        step = max(_GROUP_KEYS // longest, 1)
        for start in range(0, len(members), step):
            plan.decodes.append(_group(members[start : start + step], layout))
    return plan


def _group(members: list[tuple[range, np.ndarray]], layout: Layout) -> Group:
    cache, dtype, kv_heads, queries_per_kv = layout
    rows, slots = zip(*members, strict=True)
    lengths = np.array([each.shape for each in slots])
    queries, positions, ends = len(rows[0]), np.arange(lengths.max()), lengths.cumsum(0)
    indices = _cache_rows(np.concatenate(slots)[np.minimum(ends - lengths + positions, ends - 1)], layout)
    visible = positions <= (lengths + np.arange(-queries, 0))[:, :, None]
    mask = _mask(visible.repeat(kv_heads, 0), queries_per_kv)
    size = cache[2] // kv_heads if len(cache) == 3 else cache[2] * cache[4]
    shape = len(mask), len(positions), size
    # Keys and then values pass through the same buffer, so that it stays in the processor's cache.
    q, scores, narrow, wide = scratch((*mask.shape[:2], size), mask.shape, shape, shape)
    gathered, keys_t = narrow.view(dtype).flatten()[: wide.numel()].view(len(indices), -1), wide.mT
    wide_rows = wide.view(gathered.shape)

    def attend(keys: Tensor, values: Tensor, scale: float) -> None:
        wide_rows.copy_(torch.index_select(keys, 0, indices, out=gathered))
        torch.softmax(torch.baddbmm(mask, q, keys_t, alpha=scale, out=scores), -1, out=scores)
        wide_rows.copy_(torch.index_select(values, 0, indices, out=gathered))
        torch.bmm(scores, wide, out=q)

    return Group(torch.from_numpy(np.array(rows)), q.unflatten(0, (-1, kv_heads)), attend)


def _cache_rows(slots: np.ndarray, layout: Layout) -> Tensor:
    """The rows to gather for slots [..., L], ordered [..., key heads, L]. A row has D values, 16 in NZ."""
    cache, kv_heads = layout.cache, layout.kv_heads
    slots, heads = slots[..., None, :, None], np.arange(kv_heads)[:, None, None]
    if len(cache) == 3:
        return torch.from_numpy((slots * kv_heads + heads).ravel())
    tiles, block = cache[2], cache[3]
    starts = (slots // block * kv_heads + heads) * (tiles * block) + slots % block
    return torch.from_numpy((starts + block * np.arange(tiles)).ravel())


def _mask(visible: np.ndarray, queries_per_kv: int) -> Tensor:
    """Turn booleans [..., Q, L] into an additive mask [..., Q * queries_per_kv, L]."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf)).repeat(queries_per_kv, -2))
