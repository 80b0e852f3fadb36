"""Quicker ways to the twins' values on a CPU. The twins' own formulas remain the statement of each operator.

A decode step is bound by the number of torch calls. So a function here does all that it can without reading
a value: given its operator's arguments, it makes the results, buffers and views. It returns them with the
function that fills them, which a replay calls again and again. It returns None for a form that it leaves to
the formula. Like the formula, it works in float32, rounds once, and holds values to their limits.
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
    """The same memory, for moving values only. numpy starts a small copy several times sooner than torch."""
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).numpy()


def scratch(*shapes: Sequence[int]) -> list[Tensor]:
    """float32 buffers for the length of one run. All forms share the memory, so it stays in the cache."""
    sizes = [math.prod(shape) for shape in shapes]
    starts = [0, *accumulate(-(-size // 16) * 16 for size in sizes)]
    if starts[-1] > _arena.floats.numel():
        with torch.inference_mode(False):
            _arena.floats = _arena.floats.new_empty(2 * starts[-1])
    places = zip(starts, sizes, shapes, strict=False)
    return [_arena.floats[start : start + size].view(shape) for start, size, shape in places]
