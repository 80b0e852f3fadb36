"""Faster CPU forms of the per-token operators: norms, SwiGLU, the rotary embedding and the cache write."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascend_zoo.kernels.host.checks import check_positions, check_slots
from ascend_zoo.kernels.host.tuned import Prepared, bits, scratch

_TILE = 1 << 18  # elements converted to float32 at a time: few enough for the processor's cache


def rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Prepared:
    x, weights = scratch(input.shape, gamma.shape)
    rstd, out = x.new_empty(*input.shape[:-1], 1), input.new_empty(input.shape)
    # eps is a tensor because torch would otherwise convert the Python number on every call.
    eps, inv_size = x.new_full((), epsilon), 1 / input.shape[-1]

    def run() -> None:
        torch.linalg.vector_norm(x.copy_(input), 2, -1, True, out=rstd)
        torch.addcmul(eps, rstd, rstd, value=inv_size, out=rstd).rsqrt_()
        out.copy_(x.mul_(rstd).mul_(weights.copy_(gamma)))

    def run_on_one_row() -> None:
        x.copy_(input)
        factor[0] = scale = (row.dot(row).item() * inv_size + epsilon) ** -0.5
        out.copy_(torch.addcmul(zero, x, weights.copy_(gamma), value=scale, out=x))

    if rstd.numel() > 1 or epsilon <= 0:
        return Prepared((out, rstd), run)
    row, factor, zero = x.flatten(), rstd.numpy().reshape(1), x.new_zeros(())
    return Prepared((out, rstd), run_on_one_row)


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Prepared:
    total = x1.new_empty(x1.shape)
    results, normalize = rms_norm(total, gamma, epsilon)

    def run() -> None:
        torch.add(x1, x2, out=total)
        normalize()

    return Prepared((*results, total), run)


def swiglu(input: Tensor, dim: int = -1) -> Prepared | None:
    if input.ndim != 2:
        return None
    tokens, width = input.shape
    step = min(-(-_TILE // width), tokens)
    (x,), out, tiles = scratch((step, width)), input.new_empty(tokens, width // 2), []
    parts = zip(input.split(step), out.split(step), strict=True) if step < tokens else [(input, out)]
    for source, target in parts:
        x = x[: source.shape[0]]
        tiles.append((source, x, *x.chunk(2, 1), target))

    def run() -> None:
        for source, x, first, second, target in tiles:
            x.copy_(source)
            target.copy_(functional.silu(first, inplace=True).mul_(second))

    return Prepared(out, run)


def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    rotary_mode: str = "half",
    **_: Any,
) -> Prepared | None:
    if rotary_mode != "half" or cos_sin_cache.shape[1] != head_size:
        return None
    tokens, widths = query.shape[0], (query.shape[1], key.shape[1])
    angles, x, y = scratch((tokens, head_size), *[(tokens, sum(widths))] * 2)
    halves = tokens, -1, 2, head_size // 2
    cos, sin = angles.view(halves).chunk(2, 2)
    chosen = cos_sin_cache.new_empty(angles.shape)
    table, rows, index = bits(cos_sin_cache), bits(chosen), positions.numpy()
    pairs, new_pairs = x.view(halves), y.view(halves)
    (a, b), (new_a, new_b) = pairs.chunk(2, 2), new_pairs.chunk(2, 2)
    (q, k), (new_q, new_k) = x.split_with_sizes(widths, 1), y.split_with_sizes(widths, 1)
    new_query, new_key = query.new_empty(query.shape), key.new_empty(key.shape)

    def run() -> None:
        check_positions(index, cos_sin_cache)
        rows[...] = table[index]
        angles.copy_(chosen)
        q.copy_(query)
        k.copy_(key)
        torch.mul(pairs, cos, out=new_pairs)
        new_a.addcmul_(b, sin, value=-1)
        new_b.addcmul_(a, sin)
        new_query.copy_(new_q)
        new_key.copy_(new_k)

    return Prepared((new_query, new_key), run)


def store_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, **_: Any
) -> Prepared:
    keys, values = bits(key_cache.flatten(0, 1)), bits(value_cache.flatten(0, 1))
    new_keys, new_values, slots = bits(key), bits(value), slot_mapping.numpy()

    def run() -> None:
        check_slots(slots, len(keys))
        keys[slots], values[slots] = new_keys, new_values

    return Prepared(None, run)
