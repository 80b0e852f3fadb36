"""The function of CPU tensors that gives each operator its values."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def histc(x: Tensor, *args: Any) -> Tensor:
    """The NPU accepts integers and the CPU does not."""
    return x.float().histc(*args).to(x.dtype)


def native_layer_norm(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The NPU returns float32 statistics and the CPU those of the input's type."""
    y, mean, rstd = torch.native_layer_norm(*args)
    return y, mean.float(), rstd.float()


def softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The NPU can widen its result and the CPU cannot."""
    return lambda x, dim, half_to_float: function(x.float() if half_to_float else x, dim, False)


ATEN = {
    "aten::histc": histc,
    "aten::native_layer_norm": native_layer_norm,
    "aten::_softmax": softmax(torch._softmax),
    "aten::_log_softmax": softmax(torch._log_softmax),
    "aten::_copy_from_and_resize": lambda source, target: target.copy_(source),
}


def broken(name: str, twin: Callable[..., Any]) -> Callable[..., Any]:
    """VIRTUAL_NPU_BROKEN lists faults to play, each as OPERATOR=wrong, OPERATOR=raise or OPERATOR=abort."""
    faults = dict(each.split("=") for each in os.environ.get("VIRTUAL_NPU_BROKEN", "").split(",") if each)

    def faulty(*args: Any, **kwargs: Any) -> Any:
        if faults[name] == "abort":
            os.abort()
        if faults[name] != "wrong":
            raise RuntimeError(f"virtual-npu: {name} is broken")
        results = twin(*args, **kwargs)
        for result in tree_leaves(results):
            result.copy_(result.roll(1, -1) if result.ndim else result)
        return results

    return faulty if name in faults else twin


def find(op: torch._ops.OpOverload) -> Callable[..., Any]:
    if op.namespace != "npu":
        return ATEN.get(op.name(), op._op)

    from ascend_zoo.kernels.host import TWINS

    name = op.overloadpacket.__name__.removeprefix("_")
    if name not in TWINS:
        raise NotImplementedError(f"virtual-npu: {op} has no twin; add one to ascend_zoo/kernels/host")
    twin = broken(name, TWINS[name])
    if op.name() == "npu::_npu_moe_token_unpermute":  # this inner operator also returns the rows
        return lambda rows, *args: (twin(rows, *args), rows)
    if op._overloadname == "out":
        return lambda *args, out, workspace=None, **kwargs: twin(*args, **kwargs)
    return twin
