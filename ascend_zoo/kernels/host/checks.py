"""The assertions that host twins use. Each names the source of its limit in the error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

HALF = (torch.bfloat16, torch.float16)
FLOAT = (*HALF, torch.float32)
INDEX = (torch.int32, torch.int64)

# The dispatcher turns a dtype into its integer code wherever the vendor's schema says `int`.
_DTYPE_CODES = {1: torch.int8, 5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}
_ABOVE_DIAGONAL = [[column > row for column in range(9)] for row in range(9)]


class LimitError(ValueError):
    """A call that the vendor would reject, or that a twin does not implement."""


def documented(holds: object, limit: str) -> None:
    """A limit from the vendor's documents or CANN's source."""
    if not holds:
        raise LimitError(f"{limit} (a documented limit)")


def proven(holds: object, limit: str) -> None:
    """A limit that is not documented: vllm-ascend runs calls within it, and others are untried."""
    if not holds:
        raise LimitError(f"{limit} (the form proven by vllm-ascend's use)")


def implemented(holds: object, limit: str) -> None:
    """The twin's own limit: the vendor's operator may do more."""
    if not holds:
        raise LimitError(f"{limit} (all that the host twin implements)")


def operand(
    name: str, x: Tensor | None, shape: Sequence[int | None], *dtypes: torch.dtype, strided: bool = False
) -> Tensor:
    """Check a required tensor's shape (None is any size), type and, unless `strided`, contiguity."""
    documented(x is not None, f"{name} is required")
    assert x is not None
    if x.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, x.shape, strict=True)):
        documented(False, f"{name} must have shape {['any' if size is None else size for size in shape]}")
    if x.dtype not in dtypes:
        documented(False, f"{name} must be {' or '.join(map(str, dtypes))}")
    documented(strided or x.is_contiguous(), f"{name} must be contiguous")
    implemented(x.numel(), f"{name} must not be empty")
    return x


def paged(name: str, cache: Tensor | None, row: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Check that a cache is [blocks, block size, *row]."""
    cache = operand(name, cache, (None, None, *row), dtype)
    size = cache.shape[1]
    documented(size % 16 == 0 and size <= 1024, "the block size must be a multiple of 16, up to 1024")
    return cache


def on_host(values: Tensor | np.ndarray) -> bool:
    """Limits on values are checked only on the host, since reading a device's values would wait for it."""
    return isinstance(values, np.ndarray) or values.is_cpu


def check_slots(slots: Tensor | np.ndarray, capacity: int) -> None:
    if not on_host(slots):
        return
    values = slots.tolist()
    documented(min(values) >= 0 and max(values) < capacity, "slots must lie inside the cache")
    documented(len(set(values)) == len(values), "slots must be distinct")


def check_positions(positions: Tensor | np.ndarray, table: Tensor) -> None:
    if not on_host(positions):
        return
    values = positions.tolist()
    documented(min(values) >= 0 and max(values) < table.shape[0], "positions must be rows of cos_sin_cache")


def check_mask(mask: Tensor) -> None:
    sample = mask[::255, ::255].bool().tolist()  # 9 x 9 entries, as reading all would be slow
    documented(sample == _ABOVE_DIAGONAL, "atten_mask must be ones above the diagonal")


def as_dtype(code: torch.dtype | int | None) -> torch.dtype | None:
    return _DTYPE_CODES.get(code) if isinstance(code, int) else code
