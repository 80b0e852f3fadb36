"""The one table through which kernels reach operators, and what it is bound to."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Literal

import torch

from ascend_zoo.kernels.host import TWINS

Binding = Literal["npu", "host", "shapes"]

ops = SimpleNamespace()


def bind(kind: Binding) -> None:
    """Point `ops` at the vendor's operators, at their host twins, or at the twins' checks alone."""
    if kind == "npu":
        import torch_npu

        # Without this a cast to NZ only warns, and leaves the weight as it was.
        torch_npu.npu.config.allow_internal_format = True
        vars(ops).update({name: getattr(torch.ops.npu, name).default for name in TWINS})
    elif kind == "host":
        vars(ops).update({name: twin.host for name, twin in TWINS.items()})
    elif kind == "shapes":
        vars(ops).update({name: twin.shapes for name, twin in TWINS.items()})
    else:
        raise ValueError(f"unknown operator binding {kind!r}: use 'npu', 'host' or 'shapes'")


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
