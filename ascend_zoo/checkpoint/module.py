"""Modules whose tensors are all registered, so that `state_dict()` shows them and a reload finds them."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn


class Module(nn.Module):
    """A tensor that is assigned to an attribute becomes a buffer. Nothing here is trained."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and name not in self._buffers:
            vars(self).pop(name, None)
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def register_runtime_tensors(self, **tensors: Tensor) -> None:
        """Register tensors that no checkpoint holds, such as caches. `state_dict()` and reloads skip them."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class TensorList(Module):
    """Registered tensors that unpack like a tuple, such as a matrix and its scales."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        for number, tensor in enumerate(tensors):
            self.register_buffer(str(number), tensor)

    def __iter__(self) -> Iterator[Tensor]:
        return (tensor for tensor in self._buffers.values() if tensor is not None)
