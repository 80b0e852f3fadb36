"""Faster CPU forms of some host twins. Each twin's plain `compute` remains the operator's definition.

A decode step is bound by the number of torch calls. So a function here takes its operator's arguments and
prepares all that does not depend on their values: the results, buffers and views. It returns the results
with a `run` that fills them, and a replay calls only `run`. It returns None to leave a call to `compute`.
Like `compute`, it works in float32, rounds once, and checks the limits on values.
"""

import math
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Prepared(NamedTuple):
    results: Any
    run: Callable[[], object]


class _Arena(threading.local):
    floats = torch.empty(0, dtype=torch.float32, device="cpu")


_arena = _Arena()


def bits(x: Tensor) -> np.ndarray:
    """View x as numpy integers, for copying only. Small copies are several times faster than in torch."""
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).numpy()


def scratch(*shapes: Sequence[int]) -> list[Tensor]:
    """float32 buffers, valid during one `run`. All operators share the memory, so it stays in CPU cache."""
    sizes = [math.prod(shape) for shape in shapes]
    starts = [0, *accumulate(-(-size // 16) * 16 for size in sizes)]
    if starts[-1] > _arena.floats.numel():
        with torch.inference_mode(False):
            _arena.floats = _arena.floats.new_empty(2 * starts[-1])
    spans = zip(starts, sizes, shapes, strict=False)
    return [_arena.floats[start : start + size].view(shape) for start, size, shape in spans]
