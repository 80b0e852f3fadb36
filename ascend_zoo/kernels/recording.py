"""A step on a CPU, written down as a flat list of calls on fixed tensors, as an NPU's graph is.

Repeating the list skips the layers' Python, every view and the operators' checks of shapes. As on an NPU,
what Python decided stays decided: a replay sees neither a replaced tensor nor a changed number.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ascend_zoo.kernels.host import TWINS, Twin
from ascend_zoo.kernels.table import ops

aten = torch.ops.aten
# A recording keeps every result. A step that makes more than this is bound by arithmetic, not by calls.
MOST_BYTES = 32 << 20


class Recording(TorchDispatchMode):
    """Run the step once inside `watch`. If the recording is then `whole`, `replay` does the same again."""

    alive: ClassVar[WeakSet["Recording"]] = WeakSet()

    @classmethod
    def discard_all(cls) -> None:
        """Each step is then recorded anew at its next use."""
        for recording in cls.alive:
            recording.calls.clear()

    def __init__(self) -> None:
        super().__init__()
        self.alive.add(self)
        self.calls: list[Callable[[], object]] = []
        self.kv_lengths: list[list[int]] = []  # what each dense attention call reads
        self.whole, self.bytes = True, 0

    @contextmanager
    def watch(self) -> Iterator[None]:
        earlier = {name: getattr(ops, name) for name in TWINS}
        vars(ops).update({name: partial(self.operator, TWINS[name], call) for name, call in earlier.items()})
        try:
            with self:
                yield
        finally:
            vars(ops).update(earlier)

    def replay(self, kv_lengths: list[list[int]]) -> None:
        for own, lengths in zip(self.kv_lengths, kv_lengths, strict=True):
            own[:] = lengths
        for call in self.calls:
            call()

    def operator(self, twin: Twin, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A twin reads values, so it is one call and not the torch calls inside it."""
        if isinstance(lengths := kwargs.get("actual_seq_lengths_kv"), list):
            kwargs["actual_seq_lengths_kv"] = own = list(lengths)
            self.kv_lengths.append(own)
        with _disable_current_modes():
            if function != twin.host or not (prepared := twin.prepare(*args, **kwargs)):
                return self.call(function, args, kwargs, writes=True)
            prepared.run()
            self.keep(prepared.run, _tensors(prepared.results))
            return prepared.results

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default:
            raise RuntimeError(f"{op} brings a value to the host, which a graph cannot do")
        # A collective's caller waits for it in Python, and a change of shape in place cannot be repeated.
        if op.namespace == "c10d" or torch.Tag.inplace_view in op.tags:
            self.abandon()
        return self.call(op, args, kwargs or {}, writes=op._schema.is_mutable)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes seconds."""
        return False

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, writes: bool) -> Any:
        results = function(*args, **kwargs)
        given = {_memory(tensor) for tensor in _tensors((args, kwargs))}
        new = {place: each for place, each in enumerate(_tensors(results)) if _memory(each) not in given}
        if new and function in _QUICKER and (call := _QUICKER[function](results, *args, **kwargs)):
            self.keep(call, [results])
        elif new or writes:
            self.keep(partial(_refill, partial(function, *args, **kwargs), new), list(new.values()))
        return results

    def keep(self, call: Callable[[], object], results: list[Tensor]) -> None:
        self.bytes += sum(result.nbytes for result in results)
        if self.bytes > MOST_BYTES:
            self.abandon()
        if self.whole:
            self.calls.append(call)

    def abandon(self) -> None:
        self.whole = False
        self.calls.clear()


def _copy(result: Tensor, source: Tensor, *_: Any, **__: Any) -> Callable[[], object]:
    return partial(result.copy_, source)


def _argmax(
    result: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Callable[[], object] | None:
    """`max` finds the same places four times sooner."""
    return (
        None if dim is None else partial(torch.max, x, dim, keepdim, out=(x.new_empty(result.shape), result))
    )


_QUICKER: dict[Any, Any] = {
    aten.contiguous.default: _copy,
    aten.to.dtype: _copy,
    aten.argmax.default: _argmax,
}


def _refill(call: Callable[[], Any], kept: dict[int, Tensor]) -> None:
    results = call()
    for place, tensor in kept.items():
        tensor.copy_(results if isinstance(results, Tensor) else _tensors(results)[place])


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
