"""torch's fastest product for each shape and processor."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from ascend_zoo.kernels.host.tuned import Prepared, bits, scratch

_FEW_ROWS = 2  # widening a weight costs more than reading it once for each of these
_SMALL_WEIGHT = 1 << 17  # below this, packing and oneDNN's compiling of each new shape are not repaid
_MANY_ROWS = 64  # beyond these, oneDNN's rearranging of a plain weight on every call no longer shows
_PROMPT_ROWS = 256  # from here on, widening a weight once costs less than FBGEMM's widening for every six
_WIDENED_WHOLE = 1 << 19  # the formula widens a larger weight a tile at a time
_PANEL = 3072  # FBGEMM goes through all its columns for every six rows, so they should fit in a cache
_STRIP = 96  # columns whose sums fit in AVX2's registers
# A packed weight is another copy, so a process has only so many. Further weights are used as they lie.
MAX_PACKED_BYTES = psutil.virtual_memory().total // 16

# The weights that calls do not change, each with its packed copies, by the function that made them.
constants = WeakTensorKeyDictionary()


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
HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Prepared | None:
    if input.dtype == torch.float32:
        return None
    rows, out = input.shape[0], input.new_empty(input.shape[0], weight.shape[0])
    large = weight.numel() >= _SMALL_WEIGHT
    native = large and input.dtype in NATIVE
    if native and 1 < rows <= _MANY_ROWS and (packed := _packed(weight, _for_onednn)) is not None:
        multiply = partial(torch.ops.mkldnn._linear_pointwise.default, input, packed, bias, "none", [], "")
        return Prepared(out, lambda: out.copy_(multiply()))
    if rows >= _PROMPT_ROWS and not native:  # oneDNN's float32 is quicker, but keeps 1 MiB for each length
        return _widened(input, weight, bias, out)
    if HAS_FBGEMM and large and not native:
        if rows == 1 and bias is None and (packed := _packed(weight, _in_strips)) is not None:
            return _by_strips(input, packed, weight.shape[0])
        if packed := _packed(weight, _for_fbgemm):
            panels, factor = packed
            return _by_fbgemm(input, panels, factor, bias, out)
    operands = (input, weight.T) if bias is None else (bias, input, weight.T)
    multiply = partial(torch.mm if bias is None else torch.addmm, *operands, out=out)
    if rows <= _FEW_ROWS and bias is None and weight.is_contiguous():
        return Prepared(out, partial(_without_onednn, multiply))
    if native:
        return Prepared(out, multiply)
    return _widened(input, weight, bias, out) if weight.numel() <= _WIDENED_WHOLE else None


def _widened(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Prepared:
    flipped, parts = weight.stride(0) == 1, []
    for panel, shift, target in zip(weight.split(_PANEL), *_panels(bias, out), strict=True):
        x, wide, y = scratch(input.shape, panel.T.shape if flipped else panel.shape, target.shape)
        parts.append((panel, shift, target, wide.T if flipped else wide, y))

    def run() -> None:
        x.copy_(input)
        for panel, shift, target, wide, y in parts:
            torch.mm(x, wide.copy_(panel).T, out=y)
            target.copy_(y if shift is None else y.add_(shift))

    return Prepared(out, run)


def _panels(bias: Tensor | None, out: Tensor) -> tuple[Sequence[Tensor | None], Sequence[Tensor]]:
    targets = out.split(_PANEL, 1)
    return [None] * len(targets) if bias is None else bias.split(_PANEL), targets


def _packed(weight: Tensor, pack: Callable[[Tensor], Any]) -> Any:
    if (copies := constants.get(weight)) is None:
        return None
    if pack not in copies:
        held = sum(each.nbytes * len(own) for each, own in constants.items())
        if held + weight.nbytes > MAX_PACKED_BYTES:
            return None
        copies[pack] = pack(weight)
    return copies[pack]


def _in_strips(weight: Tensor) -> Tensor:
    """[n, k] as [strips * k, 96]: each strip of the transpose, padded, lies in one piece."""
    padded = functional.pad(weight, (0, 0, 0, -len(weight) % _STRIP)) if len(weight) % _STRIP else weight
    return padded.unflatten(0, (-1, _STRIP)).mT.contiguous().flatten(0, 1)


@cache
def _bags(rows: int, depth: int) -> tuple[Tensor, Tensor]:
    return torch.arange(rows, dtype=torch.int32), torch.arange(0, rows + 1, depth, dtype=torch.int32)


def _by_strips(input: Tensor, strips: Tensor, columns: int) -> Prepared:
    """One row's product is a weighted sum of each strip's rows, which is an embedding bag.

    Its kernel sums in float32 too, and it prefetches, which those of the products do not.
    """
    rows, depth = strips.shape[0], input.shape[1]
    x = scratch((rows,))[0].view(input.dtype)[:rows]
    row, repeated = bits(input), bits(x).reshape(-1, depth)
    operands = strips, *_bags(rows, depth), False, 0, False, x, True
    sums = input.new_empty(rows // depth, _STRIP)

    def run() -> None:
        repeated[...] = row
        sums.copy_(torch._embedding_bag_forward_only(*operands)[0])

    return Prepared(sums.view(1, -1)[:, :columns], run)


def _for_onednn(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def _for_fbgemm(weight: Tensor) -> tuple[Any, ...]:
    """Panels in float16, which FBGEMM widens in its registers, and the factor that they were divided by.

    That power of two moves the largest weight to float16's top, so bfloat16 stays exact down to 2⁻³¹ of it.
    """
    largest = max(abs(bound.item()) for bound in weight.aminmax())
    if not 2.0**-40 < largest < 2.0**40:  # also NaN, and the infinities that packing would clamp
        return ()
    factor = 2.0 ** (math.frexp(largest)[1] - 16)
    pack = torch.ops.quantized.linear_prepack_fp16
    panels = [pack(panel.float().div_(factor), None) for panel in weight.split(_PANEL)]
    return panels, torch.scalar_tensor(factor, dtype=torch.float32)


def _by_fbgemm(
    input: Tensor, panels: list[Any], factor: Tensor, bias: Tensor | None, out: Tensor
) -> Prepared:
    (x,), multiply = scratch(input.shape), torch.ops.quantized.linear_dynamic_fp16.default
    parts = list(zip(panels, *_panels(bias, out), strict=True))

    def run() -> None:
        x.copy_(input).mul_(factor)
        for panel, shift, target in parts:
            y = multiply(x, panel)
            target.copy_(y if shift is None else y.add_(shift))

    return Prepared(out, run)


def _without_onednn(multiply: Callable[[], object]) -> None:
    """torch's own kernel takes dot products, at about the speed of memory, on any processor."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        multiply()
    finally:
        torch._C._set_mkldnn_enabled(enabled)
