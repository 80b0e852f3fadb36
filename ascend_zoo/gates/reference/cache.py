"""Makes the reference round what it would cache, as int8 caches do.

ModelSlim's C8 cache rounds every value, and every key after its norm and rotation, with stored scales. Sparse
attention's caches round each 128 channels of a latent or an indexer key by their own largest magnitude.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn


class Int8Cache:
    """Takes the place of transformers' cache, but only rounds. `keys` and `values` are (scale, offset)."""

    def __init__(self, keys: tuple[Tensor, Tensor], values: tuple[Tensor, Tensor]) -> None:
        self.keys, self.values = keys, values

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return rounded(k, *self.keys), rounded(v, *self.values)


def rounded(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """x [1, heads, tokens, size]; scale and offset [heads · size]."""
    scale, offset = (each.float().view(x.shape[1], 1, -1) for each in (scale, offset))
    return (((x / scale + offset).round().clamp(-128, 127) - offset) * scale).to(x.dtype)


def give_cache(attention: nn.Module, cache: object) -> None:
    def with_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        (name,) = kwargs.keys() & {"cache", "past_key_values"}  # transformers has used both names
        return args, kwargs | {name: cache}

    attention.register_forward_pre_hook(with_cache, with_kwargs=True)


def rounded_by_tile(x: Tensor) -> Tensor:
    tiles = x.float().unflatten(-1, (-1, 128))
    step = tiles.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((tiles / step).round() * step).flatten(-2).to(x.dtype)


class Int8Keys:
    """Rounds an indexer's keys in the Hadamard basis. transformers has no hook to round the queries."""

    def update_indexer(self, k: Tensor, *_: Any) -> Tensor:
        signs = [[(-1) ** (row & column).bit_count() for column in range(128)] for row in range(128)]
        basis = torch.tensor(signs) / 128**0.5
        return (rounded_by_tile(k.float() @ basis) @ basis).to(k.dtype)

    update_compressed_states = update_indexer  # transformers has used both names


def round_sparse_caches(model: nn.Module, parts: Collection[str]) -> None:
    for path, module in model.named_modules():
        if "latents" in parts and path.endswith(".kv_a_layernorm"):
            module.register_forward_hook(lambda _module, _inputs, latent: rounded_by_tile(latent))
        elif "keys" in parts and path.endswith(".indexer"):
            give_cache(module, Int8Keys())
