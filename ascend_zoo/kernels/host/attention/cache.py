"""Twins of the cache writes, and the reading of paged caches that the attention twins share."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ascend_zoo.kernels.host.checks import FLOAT, HALF, INDEX, check_slots, documented, implemented, operand
from ascend_zoo.kernels.host.tuned.rows import store_kv
from ascend_zoo.kernels.host.twin import Results, Unused, like, twin


def store(cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Write rows [T, ...] to the T slots of a contiguous cache."""
    flat = cache.view(-1, rows[0].numel())
    check_slots(slots.flatten(), len(flat))
    flat[slots.flatten()] = rows.flatten(1).to(cache.dtype)
    return cache


def spans(
    tables: list[list[int]],
    cache_shape: Sequence[int],
    query_ends: Sequence[int],
    kv_lengths: Sequence[int],
    tokens: int,
) -> Iterator[tuple[range, int, list[int]]]:
    """For each sequence that has queries: its rows of the batch, its number of keys, and their blocks."""
    blocks, size = cache_shape
    documented(query_ends[-1] == tokens, "the last cumulative query length must be the number of tokens")
    for table, start, end, length in zip(tables, [0, *query_ends], query_ends, kv_lengths, strict=False):
        documented(start <= end <= tokens, "query lengths must be cumulative")
        documented(length <= len(table) * size, "block_table must cover each key length")
        implemented(end - start <= length, "a sequence must have a key for each of its queries")
        if start < end:
            used = table[: -(-length // size)]
            documented(min(used) >= 0 and max(used) < blocks, "block ids must lie inside the cache")
            yield range(start, end), length, used


def sequences(
    cache: Tensor, block_table: Tensor, query_ends: Sequence[int], kv_lengths: Sequence[int], tokens: int
) -> Iterator[tuple[range, Tensor]]:
    """For each sequence that has queries: its rows of the batch, and the cache slot of each of its keys."""
    size = cache.shape[1]
    offsets = torch.arange(size, device=cache.device)
    for rows, length, used in spans(block_table.tolist(), cache.shape[:2], query_ends, kv_lengths, tokens):
        yield rows, (offsets.new_tensor(used)[:, None] * size + offsets).flatten()[:length]


def causal_chunks(
    rows: range, length: int, heads: int, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Split a sequence's queries into chunks whose scores take little memory. Yields rows and causal masks.

    The last query sees all `length` keys. A chunk's mask ends at the last key that the chunk sees.
    """
    step = max((1 << 22) // (length * heads), 16)
    for start in rows[::step]:
        end = min(start + step, rows.stop)
        positions = torch.arange(length - (rows.stop - end), device=device)
        yield slice(start, end), positions <= positions[start - end :, None]


def load(cache: Tensor, slots: Tensor) -> Tensor:
    """The rows at these slots, as float32 [slots, width]."""
    if not cache.is_contiguous():  # NZ, with its tokens moved to the second dimension
        return cache[slots // cache.shape[1], slots % cache.shape[1]].flatten(1).float()
    return cache.view(cache.shape[0] * cache.shape[1], -1).index_select(0, slots).float()


def _store_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    store(key_cache, slot_mapping, key)
    store(value_cache, slot_mapping, value)


@twin(_store_kv, tuned=store_kv)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Unused = None,
    compress_seq_offsets: Unused = None,
    seq_lens: Unused = None,
    cache_mode: str | None = "PA_NZ",
) -> Results:
    implemented(cache_mode == "Norm", "cache_mode must be 'Norm'")
    tokens, heads, size = operand("key", key, (None, None, None), *FLOAT, torch.int8).shape
    operand("value", value, (tokens, heads, None), key.dtype)
    operand("key_cache", key_cache, (None, None, heads, size), key.dtype)
    operand("value_cache", value_cache, (*key_cache.shape[:3], value.shape[2]), key.dtype)
    operand("slot_mapping", slot_mapping, (tokens,), *INDEX)
    return None


@twin(lambda input, indices, updates: store(input, indices, updates))
def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Results:
    implemented(input.ndim == 2 and input.is_contiguous(), "input must be a contiguous matrix")
    operand("input", input, input.shape, *HALF, torch.float32, torch.int8, torch.int64, torch.bool)
    operand("indices", indices, (None, 1), *INDEX, strided=True)
    operand("updates", updates, (len(indices), input.shape[1]), input.dtype, strided=True)
    return like(input)
