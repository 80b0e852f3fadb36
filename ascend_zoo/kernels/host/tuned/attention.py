"""Dense attention that takes all decoding requests at once, and works out their places once a step."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_zoo.kernels.host.cache import sequences
from ascend_zoo.kernels.host.limits import check_causal_mask
from ascend_zoo.kernels.host.tuned import Prepared, scratch

_DECODE_QUERIES = 8  # a sequence with more is a prefill, and is attended alone
_SHORT_PROMPT = 64  # unless it has no more keys than this
_PREFILL_QUERIES = 128  # at a time, so that little of the masked triangle is computed
_GROUP_KEYS = 1 << 12  # gathered at a time, unless one sequence has more


class Group(NamedTuple):
    """B decodes of Q queries each, padded to L keys with their own last: other slots may hold NaN."""

    rows: Tensor  # [B, Q]
    places: Tensor  # of [B, L, key heads, D]
    mask: Tensor  # [B, 1, Q * heads a key head, L], to add to the scores
    q: Tensor  # scratch, like the rest: [B, key heads, Q * heads a key head, D]
    gathered: Sequence[Tensor]  # keys, then values, in the cache's type and pieces
    wide: Sequence[Tensor]  # the same in float32
    k: Tensor  # and again, as [B, key heads, L, D]
    v: Tensor


class Plan(NamedTuple):
    decodes: list[Group]
    prefills: list[tuple[slice, Tensor]]  # rows, and the places of [L, key heads, D]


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
    sharing, keys, values = heads // kv_heads, key.flatten(0, -2), value.flatten(0, -2)
    table, ends = block_table.numpy(), tuple(actual_seq_lengths)
    out, sizes = torch.empty_like(query), (key.shape, key.dtype, tokens, kv_heads, sharing)
    # The queries that share a key head are one matrix.
    q, y = (each.view(tokens, kv_heads, sharing, size) for each in (query, out))

    def decode(group: Group) -> Tensor:
        for cache, gathered, wide in zip((keys, values), group.gathered, group.wide, strict=True):
            wide.copy_(torch.index_select(cache, 0, group.places, out=gathered))
        return functional.scaled_dot_product_attention(group.q, group.k, group.v, group.mask, scale=scale)

    def run() -> None:
        plan = _plan(table.tobytes(), ends, tuple(actual_seq_lengths_kv), *sizes)
        for group in plan.decodes:
            if group.rows.shape[0] == tokens:  # the usual step, which needs no reordering
                group.q.copy_(q)
                y.copy_(decode(group))
                return
            queries = q[group.rows].transpose(1, 2)
            group.q.view(queries.shape).copy_(queries)
            y[group.rows] = decode(group).view(queries.shape).transpose(1, 2).to(out.dtype)
        for rows, places in plan.prefills:
            wide = (each.index_select(0, places).float() for each in (keys, values))
            k, v = (each.view(1, -1, kv_heads, size).transpose(1, 2) for each in wide)
            _causal(q[rows].transpose(0, 1), k, v, y[rows].transpose(0, 1), scale)

    return Prepared((out, out.new_empty(0, dtype=torch.float32)), run)


def _causal(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
    """q and out [key heads, Q, heads a key head, D] are the last tokens of k and v [1, key heads, L, D]."""
    (_, tokens, sharing, _), length = q.shape, k.shape[2]
    step, seen = min(_PREFILL_QUERIES, tokens), length - tokens
    # Each chunk's mask is a bottom right corner of this one.
    mask = k.new_zeros(step * sharing, length)
    mask[:, -step:] = _mask(torch.ones(step, step, dtype=torch.bool).tril_(), sharing)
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
    block_table = torch.frombuffer(bytearray(table), dtype=torch.int32).view(len(ends), -1)
    pages = torch.empty(cache[0], cache[-2], 0)
    plan, alike = Plan([], []), defaultdict(list)
    for rows, slots in sequences(pages, block_table, ends, lengths, tokens):
        if len(rows) > _DECODE_QUERIES and len(slots) > _SHORT_PROMPT:
            plan.prefills.append((slice(rows.start, rows.stop), _places(slots, cache)))
        else:
            # Lengths within a factor of two go together, as do all short ones.
            alike[len(rows), 1 << max(len(slots) - 1, 255).bit_length()].append((rows, slots))
    for (queries, longest), members in alike.items():
        step = max(_GROUP_KEYS // longest, 1)
        for start in range(0, len(members), step):
            all_rows, all_slots = zip(*members[start : start + step], strict=True)
            padded, visible = _pad(all_slots, queries)
            places, mask = _places(padded.flatten(), cache), _mask(visible, sharing)[:, None]
            size = cache[2] // kv_heads if len(cache) == 3 else cache[2] * cache[4]
            batch, keys = padded.shape
            q, narrow, *both = scratch(
                (batch, kv_heads, queries * sharing, size), *[(batch, keys, kv_heads, size)] * 3
            )
            gathered = tuple(narrow.view(dtype).view(2, len(places), -1))
            wide, (k, v) = [each.view(len(places), -1) for each in both], (x.transpose(1, 2) for x in both)
            plan.decodes.append(Group(torch.tensor(all_rows), places, mask, q, gathered, wide, k, v))
    return plan


def _pad(slots: Sequence[Tensor], queries: int) -> tuple[Tensor, Tensor]:
    """Slots [B, L], and which of them each query may see, [B, Q, L]."""
    lengths = torch.tensor([each.shape for each in slots])
    positions, ends = torch.arange(int(lengths.max())), lengths.cumsum(0)
    padded = torch.cat(list(slots))[torch.minimum(ends - lengths + positions, ends - 1)]
    return padded, positions <= (lengths + torch.arange(-queries, 0))[..., None]


def _places(slots: Tensor, cache: torch.Size) -> Tensor:
    """Where these slots lie in a cache, counted in its unbroken pieces: tokens, or NZ's sixteens."""
    if len(cache) == 3:
        return slots
    pieces, block = cache[1] * cache[2], cache[3]
    starts = slots // block * (pieces * block) + slots % block
    return (starts[:, None] + block * torch.arange(pieces)).flatten()


def _mask(visible: Tensor, sharing: int) -> Tensor:
    """[..., Q, L] truths to a mask, in which each of `sharing` heads has its own row."""
    return torch.where(visible, 0.0, -torch.inf).repeat_interleave(sharing, -2)
