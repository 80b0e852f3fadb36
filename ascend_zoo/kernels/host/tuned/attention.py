"""Dense attention that takes all decoding requests at once, and works out their slots once a step."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_zoo.kernels.host.cache import causal_chunks, load, sequences
from ascend_zoo.kernels.host.limits import check_causal_mask

_DECODE_QUERIES = 8  # a sequence with more is a prefill, and is attended alone
_PREFILL_QUERIES = 128  # at a time, so that little of the masked triangle is computed
_GROUP_KEYS = 1 << 12  # gathered at a time, unless one sequence has more


class Group(NamedTuple):
    """B sequences of Q queries each, padded to L keys with their own last: other slots may hold NaN."""

    rows: Tensor  # [B * Q]
    slots: Tensor  # [B * L]
    mask: Tensor  # [B, 1, Q * heads a key head, L], to add to the scores


class Plan(NamedTuple):
    decodes: list[Group]
    prefills: list[tuple[range, Tensor]]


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
) -> Any:
    if query_rope is not None or key.dtype == torch.int8:
        return NotImplemented
    check_causal_mask(atten_mask)
    if key.ndim == 5:  # NZ
        key, value = key.movedim(3, 1), value.movedim(3, 1)
    tokens, heads, _size = query.shape
    kv_heads = num_key_value_heads or heads
    lengths = tuple(actual_seq_lengths), tuple(actual_seq_lengths_kv)
    plan = _plan(block_table.numpy().tobytes(), *lengths, key.shape[:2], tokens, heads // kv_heads)
    no_lse = torch.empty(0, dtype=torch.float32)
    if len(plan.decodes) == 1 and not plan.prefills:
        return _decode(query, key, value, plan.decodes[0], kv_heads, scale), no_lse
    out = torch.empty_like(query)
    for group in plan.decodes:
        out[group.rows] = _decode(query[group.rows], key, value, group, kv_heads, scale)
    for rows, slots in plan.prefills:
        k, v = (
            load(cache, slots).view(1, len(slots), kv_heads, -1).transpose(1, 2) for cache in (key, value)
        )
        for chunk, visible in causal_chunks(rows, len(slots), 1, query.device, _PREFILL_QUERIES):
            seen = visible.shape[1]
            mask = _additive(visible[None], heads // kv_heads)
            out[chunk] = _attend(query[chunk], k[:, :, :seen], v[:, :, :seen], mask, scale)
    return out, no_lse


def _decode(query: Tensor, key: Tensor, value: Tensor, group: Group, kv_heads: int, scale: float) -> Tensor:
    shape = group.mask.shape[0], -1, kv_heads, query.shape[2]
    k, v = load(key, group.slots).view(shape), load(value, group.slots).view(shape)
    return _attend(query, k.transpose(1, 2), v.transpose(1, 2), group.mask, scale)


def _attend(query: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """query [B * Q, heads, D] over k and v [B, key heads, L, D]. A key head's queries are one matrix."""
    batch, kv_heads, _, size = k.shape
    if query.shape[0] == batch:
        q = query.float().view(batch, kv_heads, -1, size)
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    else:
        q = query.float().view(batch, query.shape[0] // batch, kv_heads, -1, size).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q.flatten(2, 3), k, v, mask, scale=scale)
        y = y.view(q.shape).transpose(1, 2)
    return y.to(dtype=query.dtype, memory_format=torch.contiguous_format).view(query.shape)


def _additive(visible: Tensor, sharing: int) -> Tensor:
    """[B, Q, L] truths to a mask, in which each of `sharing` heads has its own row."""
    return torch.where(visible, 0.0, -torch.inf).repeat_interleave(sharing, 1)[:, None]


@lru_cache(maxsize=1)
def _plan(
    table: bytes, ends: Sequence[int], lengths: Sequence[int], pages: torch.Size, tokens: int, sharing: int
) -> Plan:
    """Every layer of a step asks for the same one."""
    block_table = torch.frombuffer(bytearray(table), dtype=torch.int32).view(len(ends), -1)
    plan, alike = Plan([], []), defaultdict(list)
    for rows, slots in sequences(torch.empty(*pages, 0), block_table, ends, lengths, tokens):
        if len(rows) > _DECODE_QUERIES:
            plan.prefills.append((rows, slots))
        else:
            # Lengths within a factor of two go together, as do all short ones.
            alike[len(rows), 1 << max(len(slots) - 1, 255).bit_length()].append((rows, slots))
    for (queries, longest), members in alike.items():
        step = max(_GROUP_KEYS // longest, 1)
        for start in range(0, len(members), step):
            plan.decodes.append(_group(members[start : start + step], queries, sharing))
    return plan


def _group(members: list[tuple[range, Tensor]], queries: int, sharing: int) -> Group:
    lengths = torch.tensor([len(slots) for _, slots in members])
    positions, ends = torch.arange(int(lengths.max())), lengths.cumsum(0)[:, None]
    padded = torch.minimum(ends - lengths[:, None] + positions, ends - 1)
    visible = positions <= lengths[:, None, None] + torch.arange(-queries, 0)[:, None]
    return Group(
        torch.tensor([row for rows, _ in members for row in rows]),
        torch.cat([slots for _, slots in members])[padded.flatten()],
        _additive(visible, sharing),
    )
