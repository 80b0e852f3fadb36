"""The form of dense attention that reads a paged int8 cache: one query a sequence, in BSH layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_zoo.kernels.host.attention.cache import load, sequences
from ascend_zoo.kernels.host.checks import HALF, documented, operand, paged


def check(
    query: Tensor,
    caches: Sequence[Tensor],
    antiquant: Sequence[Tensor | None],
    block_table: Tensor | None,
    kv_lengths: Sequence[int] | None,
    heads: int,
    kv_heads: int,
    block_size: int,
) -> None:
    """`antiquant` holds the keys' scale and offset, then the values'."""
    batch, tokens, width = operand("query", query, (None, None, None), *HALF).shape
    documented(tokens == 1, "an int8 cache that is not NZ must have one query a sequence")
    documented(batch <= 65536 and heads <= 256, "there must be at most 65536 sequences and 256 heads")
    documented(heads % kv_heads == 0 and heads <= 64 * kv_heads, "a key head must serve 1 to 64 heads")
    size = width // heads
    documented(size * heads == width and size % 32 == 0 and size <= 512, "D must be 32, 64, ... 512")
    documented(block_size % 32 == 0 and block_size <= 512, "block_size must be 32, 64, ... 512")
    for cache in caches:
        paged("a cache", cache, (kv_heads * size,), torch.int8)
        documented(cache.shape[1] == block_size, "block_size must be the caches'")
    for tensor in antiquant:
        operand("each antiquant scale and offset", tensor, (1, kv_heads * size), query.dtype)
    operand("block_table", block_table, (batch, None), torch.int32)
    documented(len(kv_lengths or ()) == batch, "each sequence must have a key length")


def attend(
    query: Tensor,
    caches: Sequence[Tensor],
    antiquant: Sequence[Tensor],
    block_table: Tensor,
    kv_lengths: Sequence[int],
    kv_heads: int,
    scale: float,
) -> Tensor:
    out, size = torch.empty_like(query), caches[0].shape[2] // kv_heads
    for (row,), slots in sequences(caches[0], block_table, range(1, len(query) + 1), kv_lengths, len(query)):
        k, v = (
            ((load(cache, slots) + offset) * step).view(-1, kv_heads, size).transpose(0, 1)
            for cache, step, offset in zip(caches, antiquant[::2], antiquant[1::2], strict=True)
        )
        scores = query[row].float().view(kv_heads, -1, size) @ k.mT
        out[row, 0] = ((scores * scale).softmax(-1) @ v).flatten()
    return out
