"""The operators that treat each token alone: norms, the gate, the rotation and the cache write."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascend_zoo.kernels.host.limits import check_positions, check_slots


@cache
def _constant(value: float) -> Tensor:
    """torch would wrap and convert a Python number on every call."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    x = input.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    length = torch.linalg.vector_norm(x, 2, -1, True)
    rstd = torch.addcmul(_constant(epsilon), length, length, value=1 / x.shape[-1]).rsqrt_()
    return x.mul_(rstd).mul_(gamma).to(dtype=input.dtype), rstd


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    total = x1.add(x2).contiguous()
    return *rms_norm(total, gamma, epsilon), total


def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    first, second = input.to(dtype=torch.float32, copy=True).chunk(2, dim)
    return functional.silu(first, inplace=True).mul_(second).to(dtype=input.dtype).contiguous()


def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    rotary_mode: str = "half",
    **_: Any,
) -> Any:
    if rotary_mode != "half" or cos_sin_cache.shape[1] != head_size:
        return NotImplemented
    check_positions(positions, cos_sin_cache)
    tokens, widths = query.shape[0], (query.shape[1], key.shape[1])
    halves = tokens, -1, 2, head_size // 2
    cos, sin = cos_sin_cache.index_select(0, positions).float().view(halves).unbind(2)
    both = torch.cat((query, key), 1).float()
    a, b = both.view(halves).unbind(2)
    carried = a.mul(sin)
    a.mul_(cos).addcmul_(b, sin, value=-1)
    torch.addcmul(carried, b, cos, out=b)
    new_query, new_key = both.split_with_sizes(widths, 1)
    return new_query.to(dtype=query.dtype), new_key.to(dtype=key.dtype)


def store_both(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, **_: Any
) -> None:
    keys, values, slots = key_cache.flatten(0, 1), value_cache.flatten(0, 1), (slot_mapping,)
    check_slots(slot_mapping, keys.shape[0])
    keys.index_put_(slots, key)
    values.index_put_(slots, value)
