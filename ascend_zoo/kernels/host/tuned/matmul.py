"""torch's fastest product for each shape. No weight is packed, so none is held twice."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Below these sizes a call to oneDNN, and its compiling of each new shape, cost more than they save.
_FEW_ROWS = 3
_SMALL_WEIGHT = 1 << 17
_MANY_ROWS = 64


def _native_types() -> set[torch.dtype]:
    """What the processor multiplies by instruction. oneDNN emulates others, slower than widening them."""
    has, onednn = torch.cpu.get_capabilities().get, torch.ops.mkldnn
    native = set()
    if any(map(has, ("avx512_bf16", "amx_bf16", "bf16"))) and onednn._is_mkldnn_bf16_supported():
        native.add(torch.bfloat16)
    if has("amx_fp16") and onednn._is_mkldnn_fp16_supported():
        native.add(torch.float16)
    return native


NATIVE = _native_types() if torch.backends.mkldnn.is_available() else set()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    rows = input.shape[0]
    if rows < _FEW_ROWS and bias is None and weight.is_contiguous():
        return _dot_products(input.contiguous(), weight)
    if input.dtype not in NATIVE or weight.numel() < _SMALL_WEIGHT:
        return NotImplemented
    if rows < _MANY_ROWS and bias is None:
        # oneDNN rearranges its right operand on every call, so that should be the small one.
        return torch.mm(weight, input.T).T.contiguous()
    return functional.linear(input, weight, bias)


def _dot_products(input: Tensor, weight: Tensor) -> Tensor:
    """torch's own kernel reads each row of the weight once, at the speed of memory, on any processor."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return functional.linear(input, weight)
    finally:
        torch._C._set_mkldnn_enabled(enabled)
