"""Dense attention that takes all decoding requests at once, and works out their places once a step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_zoo.kernels.host.attention.cache import spans
from ascend_zoo.kernels.host.checks import check_causal_mask
from ascend_zoo.kernels.host.tuned import Prepared, scratch

_DECODE_QUERIES = 8  # a sequence with more is a prefill, and is attended alone
_SHORT_PROMPT = 64  # unless it has no more keys than this
_PREFILL_QUERIES = 128  # at a time, so that little of the masked triangle is computed
_GROUP_KEYS = 1 << 12  # gathered at a time, unless one sequence has more


class Group(NamedTuple):
    """B decodes of Q queries each, padded to L keys with their own last: other slots may hold NaN."""

    rows: Tensor  # [B, Q]
    q: Tensor  # scratch: [B, key heads, Q * heads a key head, D]
    attend: Callable[[Tensor, Tensor, float], None]  # of keys, values and scale; the result replaces q


class Plan(NamedTuple):
    decodes: list[Group]
    prefills: list[tuple[slice, Tensor]]  # rows, and the places of [key heads, L, D]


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
    check_causal_mask(atten_mask)
    tokens, heads, size = query.shape
    kv_heads = num_key_value_heads or heads
    sharing, piece = heads // kv_heads, min(size, key.shape[-1])
    keys, values = key.view(-1, piece), value.view(-1, piece)
    table, ends = block_table.numpy(), tuple(actual_seq_lengths)
    out, sizes = torch.empty_like(query), (key.shape, key.dtype, tokens, kv_heads, sharing)
    # The queries that share a key head are one matrix.
    q, y = (each.view(tokens, kv_heads, sharing, size) for each in (query, out))

    def run() -> None:
        plan = _plan(table.tobytes(), ends, tuple(actual_seq_lengths_kv), *sizes)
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
        for rows, places in plan.prefills:
            wide = (each.index_select(0, places).float() for each in (keys, values))
            k, v = (each.view(1, kv_heads, -1, size) for each in wide)
            _causal(q[rows].transpose(0, 1), k, v, y[rows].transpose(0, 1), scale)

    return Prepared((out, out.new_empty(0, dtype=torch.float32)), run)


def _causal(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
    """q and out [key heads, Q, heads a key head, D] are the last tokens of k and v [1, key heads, L, D]."""
    (_, tokens, sharing, _), length = q.shape, k.shape[2]
    step, seen = min(_PREFILL_QUERIES, tokens), length - tokens
    # Each chunk's mask is a bottom right corner of this one.
    mask = k.new_zeros(step * sharing, length)
    mask[:, -step:] = _mask(np.tri(step, dtype=bool), sharing)
    for chunk, target in zip(q.split(step, 1), out.split(step, 1), strict=True):
        seen += chunk.shape[1]
        wide = chunk.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)
        operands = wide[None], k[:, :, :seen], v[:, :, :seen], mask[-wide.shape[1] :, -seen:]
        target.copy_(functional.scaled_dot_product_attention(*operands, scale=scale).view(chunk.shape))


@lru_cache(maxsize=1)
def _plan(
    table: bytes,
    ends: Sequence[int],
    lengths: Sequence[int],
    cache: torch.Size,
    dtype: torch.dtype,
    tokens: int,
    kv_heads: int,
    sharing: int,
) -> Plan:
    """Every layer of a step asks for the same one."""
    block_table = np.frombuffer(table, np.int32).reshape(len(ends), -1)
    plan, alike = Plan([], []), defaultdict(list)
    for rows, length, blocks in spans(block_table.tolist(), (cache[0], cache[-2]), ends, lengths, tokens):
        slots = (np.array(blocks)[:, None] * cache[-2] + np.arange(cache[-2])).ravel()[:length]
        if len(rows) > _DECODE_QUERIES and length > _SHORT_PROMPT:
            plan.prefills.append((slice(rows.start, rows.stop), _places(slots, cache, kv_heads)))
        else:
            # Lengths within a factor of two go together, as do all short ones.
            alike[len(rows), 1 << max(length - 1, 255).bit_length()].append((rows, slots))
    for (_, longest), members in alike.items():
        step = max(_GROUP_KEYS // longest, 1)
        for start in range(0, len(members), step):
            plan.decodes.append(_group(members[start : start + step], cache, dtype, kv_heads, sharing))
    return plan


def _group(
    members: list[tuple[range, np.ndarray]],
    cache: torch.Size,
    dtype: torch.dtype,
    kv_heads: int,
    sharing: int,
) -> Group:
    rows, slots = zip(*members, strict=True)
    lengths = np.array([each.shape for each in slots])
    queries, positions, ends = len(rows[0]), np.arange(lengths.max()), lengths.cumsum(0)
    places = _places(np.concatenate(slots)[np.minimum(ends - lengths + positions, ends - 1)], cache, kv_heads)
    visible = positions <= (lengths + np.arange(-queries, 0))[:, :, None]
    mask = _mask(visible.repeat(kv_heads, 0), sharing)
    size = cache[2] // kv_heads if len(cache) == 3 else cache[2] * cache[4]
    shape = len(mask), len(positions), size
    # Keys and then values pass through one buffer, which so stays in the processor's cache.
    q, scores, narrow, wide = scratch((*mask.shape[:2], size), mask.shape, shape, shape)
    gathered, flipped = narrow.view(dtype).flatten()[: wide.numel()].view(len(places), -1), wide.mT
    pieces = wide.view(gathered.shape)

    def attend(keys: Tensor, values: Tensor, scale: float) -> None:
        pieces.copy_(torch.index_select(keys, 0, places, out=gathered))
        torch.softmax(torch.baddbmm(mask, q, flipped, alpha=scale, out=scores), -1, out=scores)
        pieces.copy_(torch.index_select(values, 0, places, out=gathered))
        torch.bmm(scores, wide, out=q)

    return Group(torch.from_numpy(np.array(rows)), q.unflatten(0, (-1, kv_heads)), attend)


def _places(slots: np.ndarray, cache: torch.Size, kv_heads: int) -> Tensor:
    """Where slots [..., L] lie, as [..., key heads, L], in a cache's unbroken pieces: heads, or NZ's 16s."""
    slots, heads = slots[..., None, :, None], np.arange(kv_heads)[:, None, None]
    if len(cache) == 3:
        return torch.from_numpy((slots * kv_heads + heads).ravel())
    pieces, block = cache[2], cache[3]
    starts = (slots // block * kv_heads + heads) * (pieces * block) + slots % block
    return torch.from_numpy((starts + block * np.arange(pieces)).ravel())


def _mask(visible: np.ndarray, sharing: int) -> Tensor:
    """[..., Q, L] truths to a mask, in which each of `sharing` heads has its own row."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf)).repeat(sharing, -2))
