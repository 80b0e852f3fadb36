"""The one table through which kernels reach operators, and what it is bound to."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch

from ascend_zoo.kernels.host import TWINS, Twin

Binding = Literal["npu", "host", "shapes"]

CANN_WITH_NZ_CACHES = (9, 2, 1)

# Beside the operators it holds two facts that layers read at load, and that a run on shapes keeps:
# `nz_caches`, whether Qwen3's fused prolog may be used, and `plain`, the operators that plain torch replaces.
ops = SimpleNamespace()


def bind(kind: Binding) -> None:
    """Point `ops` at the vendor's operators, at their host twins, or at the twins' checks alone."""
    if kind == "npu":
        import torch_npu

        # Without this a cast to NZ only warns, and leaves the weight as it was.
        torch_npu.npu.config.allow_internal_format = True
        ops.nz_caches, ops.plain = has_nz_caches(torch_npu.utils.get_cann_version()), frozenset()
        vars(ops).update({name: getattr(torch.ops.npu, name).default for name in TWINS})
    elif kind == "host":
        ops.nz_caches, ops.plain = True, frozenset()
        vars(ops).update({name: twin.host for name, twin in TWINS.items()})
    elif kind == "shapes":
        vars(ops).update({name: twin.shapes for name, twin in TWINS.items()})
    else:
        raise ValueError(f"unknown operator binding {kind!r}: use 'npu', 'host' or 'shapes'")


def has_nz_caches(cann: str) -> bool:
    """CANN's versions look like 9.2.1, 9.2.0-beta.1 or 8.3.RC1.alpha001."""
    numbers = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", cann)
    return numbers is not None and tuple(map(int, numbers.groups("0"))) >= CANN_WITH_NZ_CACHES


def use_plain(names: Collection[str]) -> None:
    """After `bind` and before loading: replace these operators by their twins' torch, on the device.

    Plain torch cannot read the NZ layout, so nothing takes it, and the operators that need it go plain too.
    Those that communicate are never called: their callers use separate collectives.
    """
    if not names:
        return
    ops.nz_caches = False
    ops.plain = frozenset({*names, "npu_format_cast", *(name for name, twin in TWINS.items() if twin._nz)})
    vars(ops).update({name: partial(on_device, TWINS[name]) for name in ops.plain})
    ops.npu_format_cast = lambda weight, layout: weight


def on_device(twin: Twin, first: Any, *args: Any, **kwargs: Any) -> Any:
    with (first if isinstance(first, torch.Tensor) else first[0]).device:
        return twin(first, *args, **kwargs)


@contextmanager
def bound(kind: Binding) -> Iterator[None]:
    """Bind the table for the length of a `with` block."""
    earlier = dict(vars(ops))
    bind(kind)
    try:
        yield
    finally:
        vars(ops).update(earlier)


bind("host")
