"""Twins of the rotary embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_zoo.kernels.host.checks import HALF, check_positions, documented, implemented, operand
from ascend_zoo.kernels.host.maths import rotate_pairs
from ascend_zoo.kernels.host.tuned import rows
from ascend_zoo.kernels.host.twin import Results, Unused, like, twin
from ascend_zoo.kernels.limits import ROPE_SIZE

ROPE_ALIGNMENT = 32


def has_aligned_rows(x: Tensor) -> bool:
    """Whether `npu_mrope` can read x in place: it takes only a row stride, in units of 32 bytes."""
    return x.is_contiguous() or (x.stride(1) == 1 and x.stride(0) % 16 == 0)


def _mrope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, head_size: int, rotary_mode: str
) -> Sequence[Tensor]:
    check_positions(positions, cos_sin_cache)
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    both = torch.cat([query, key], 1).float()
    rotated = both.unflatten(1, (-1, head_size))[..., : cos_sin_cache.shape[1]]
    a, b = rotated.chunk(2, -1) if rotary_mode == "half" else (rotated[..., 0::2], rotated[..., 1::2])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return both.split([query.shape[1], key.shape[1]], 1)


@twin(_mrope, tuned=rows.mrope)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str = "half",
    cache_mode: Unused = "default",
) -> Results:
    implemented(not any(mrope_section or ()), "mrope_section must be all zeros")
    # The operator's page spells it "interleaved", which the wrapper rejects.
    documented(rotary_mode in ("half", "interleave"), "rotary_mode must be 'half' or 'interleave'")
    tokens = len(operand("positions", positions, (None,), torch.int64))
    operand("query", query, (tokens, None), *HALF, strided=True)
    operand("key", key, (tokens, None), query.dtype, strided=True)
    documented(has_aligned_rows(query) and has_aligned_rows(key), "rows must be dense and 32 bytes aligned")
    rotated = operand("cos_sin_cache", cos_sin_cache, (None, None), query.dtype).shape[1]
    aligned = head_size % ROPE_ALIGNMENT == rotated % ROPE_ALIGNMENT == 0
    documented(aligned, "head and rotary sizes must be multiples of 32")
    documented(rotated <= head_size, "the rotary size must not exceed head_size")
    whole_heads = query.shape[1] % head_size == key.shape[1] % head_size == 0
    documented(whole_heads, "query and key must be whole heads")
    return like(query), like(key)


@twin(rotate_pairs)
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Results:
    batch, _, length, _ = operand("x", x, (None, None, None, ROPE_SIZE), *HALF).shape
    operand("cos", cos, (batch, 1, length, ROPE_SIZE), x.dtype)
    operand("sin", sin, cos.shape, x.dtype)
    return like(x)
