"""ModelSlim's int8 cache (C8): every key, after its norm and rotation, and every value is rounded."""

from typing import Any

from torch import Tensor, nn


class Int8Cache:
    """Stands where transformers' attention expects its cache. It keeps nothing."""

    def __init__(self, keys: tuple[Tensor, Tensor], values: tuple[Tensor, Tensor]) -> None:
        self.keys, self.values = keys, values

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return rounded(k, *self.keys), rounded(v, *self.values)


def rounded(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """x [1, heads, tokens, size]; scale and offset [heads · size]."""
    scale, offset = (each.float().view(x.shape[1], 1, -1) for each in (scale, offset))
    return (((x / scale + offset).round().clamp(-128, 127) - offset) * scale).to(x.dtype)


def round_through_int8(attention: nn.Module, *scales: Tensor) -> None:
    """`scales` are the keys' scale and offset, then the values'."""
    cache = Int8Cache((scales[0], scales[1]), (scales[2], scales[3]))

    def with_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        (name,) = kwargs.keys() & {"cache", "past_key_values"}  # transformers has used both names
        return args, kwargs | {name: cache}

    attention.register_forward_pre_hook(with_cache, with_kwargs=True)
