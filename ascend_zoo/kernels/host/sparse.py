"""Twins of the lightning indexer and of attention over the positions that it picks."""

import torch
from torch import Tensor

from ascend_zoo.kernels.host.cache import causal_chunks, load, sequences
from ascend_zoo.kernels.host.limits import (
    HALF,
    LATENT_SIZE,
    MLA_HEADS,
    ROPE_SIZE,
    documented,
    implemented,
    operand,
    paged,
)
from ascend_zoo.kernels.host.twin import Result, Results, Unused, like, twin


def _check_batch(
    layouts: tuple[str, str], block_table: Tensor | None, query_ends: Tensor | None, kv_lengths: Tensor | None
) -> None:
    implemented(layouts == ("TND", "PA_BSND"), "the layouts must be 'TND' and 'PA_BSND'")
    batch = len(operand("the query lengths", query_ends, (None,), torch.int32))
    operand("the key lengths", kv_lengths, (batch,), torch.int32)
    operand("block_table", block_table, (batch, None), torch.int32)


def _select(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    sparse_count: int,
) -> tuple[Tensor, None]:
    tokens, heads, _ = query.shape
    indices = query.new_full((tokens, 1, sparse_count), -1, dtype=torch.int32)
    ends, lengths = actual_seq_lengths_query.tolist(), actual_seq_lengths_key.tolist()
    for rows, slots in sequences(key, block_table, ends, lengths, tokens):
        keys = load(key, slots)
        for chunk, visible in causal_chunks(rows, len(slots), heads, query.device):
            by_head = (query[chunk].float() @ keys[: visible.shape[1]].T).relu_()
            scores = (weights[chunk, None].float() @ by_head)[:, 0].masked_fill_(~visible, -torch.inf)
            # Ties are common, since relu gives exact zeros. A stable sort breaks them alike in every batch.
            best = scores.argsort(descending=True, stable=True)[:, :sparse_count]
            indices[chunk, 0, : best.shape[1]] = best.where(visible.gather(1, best), -1)
    return indices, None


@twin(_select)
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: Unused = 3,
    pre_tokens: Unused = 2**63 - 1,
    next_tokens: Unused = 2**63 - 1,
    return_value: Unused = False,
) -> Results:
    _check_batch((layout_query, layout_key), block_table, actual_seq_lengths_query, actual_seq_lengths_key)
    tokens, heads, size = operand("query", query, (None, None, 128), *HALF).shape
    documented(heads <= 64, "there must be at most 64 heads")
    paged("key", key, (1, size), query.dtype)
    operand("weights", weights, (tokens, heads), query.dtype, torch.float32)
    documented(
        1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024),
        "sparse_count must be 1 to 2048, or a multiple of 1024 up to 8192",
    )
    return Result((tokens, 1, sparse_count), torch.int32), Result((0,), query.dtype)


def _chosen(indices: Tensor, visible: Tensor) -> Tensor:
    """Turn positions [rows, count], padded with -1, into a mask shaped as `visible`."""
    valid = indices >= 0
    documented(valid[:, 0].all() and (valid[:, :-1] >= valid[:, 1:]).all(), "valid indices must come first")
    implemented((indices < visible.sum(1, keepdim=True)).all(), "indices must not lie after their query")
    chosen = torch.zeros_like(visible).scatter_(1, indices.where(valid, indices[:, :1]).long(), True)
    implemented(chosen.sum() == valid.sum(), "a query's indices must be distinct")
    return chosen


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
) -> tuple[Tensor, None, None]:
    documented(value.data_ptr() == key.data_ptr(), "key and value must be the same cache")
    tokens, heads, _ = query.shape
    out = torch.empty_like(query)
    ends, lengths = actual_seq_lengths_query.tolist(), actual_seq_lengths_kv.tolist()
    for rows, slots in sequences(key, block_table, ends, lengths, tokens):
        latents, ropes = load(key, slots), load(key_rope, slots)
        for chunk, visible in causal_chunks(rows, len(slots), heads, query.device):
            seen = visible.shape[1]
            scores = query[chunk].float() @ latents[:seen].T + query_rope[chunk].float() @ ropes[:seen].T
            scores.mul_(scale_value).masked_fill_(
                ~_chosen(sparse_indices[chunk, 0], visible)[:, None], -torch.inf
            )
            out[chunk] = scores.softmax(-1) @ latents[:seen]
    return out, None, None


@twin(_attend)
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: Unused = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: Unused = 3,
    pre_tokens: Unused = 2**63 - 1,
    next_tokens: Unused = 2**63 - 1,
    attention_mode: int = 0,
    return_softmax_lse: Unused = False,
    sinks: Unused = None,
) -> Results:
    _check_batch((layout_query, layout_kv), block_table, actual_seq_lengths_query, actual_seq_lengths_kv)
    documented(attention_mode == 2, "attention_mode must be 2")
    tokens, heads, _ = operand("query", query, (None, None, LATENT_SIZE), *HALF).shape
    documented(heads in MLA_HEADS, "the number of heads must be a power of two, up to 128")
    operand("query_rope", query_rope, (tokens, heads, ROPE_SIZE), query.dtype)
    paged("key", key, (1, LATENT_SIZE), query.dtype)
    operand("value", value, key.shape, query.dtype)
    operand("key_rope", key_rope, (*key.shape[:3], ROPE_SIZE), query.dtype)
    operand("sparse_indices", sparse_indices, (tokens, 1, None), torch.int32)
    return like(query), Result((0,), torch.float32), Result((0,), torch.float32)
