"""Operators that communicate: the fused exchange of tokens with their experts, and fused products."""

from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ascend_zoo.kernels.host.collective import DISPATCH, MATMUL_DEPTHS, MATMUL_RANKS, MAX_CHOSEN, MAX_EXPERTS
from ascend_zoo.kernels.table import ops

Hardware = Literal["a2", "a3"]
MIB = 1 << 20


class Communicator(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def rank(self) -> int: ...


class Arrived(NamedTuple):
    """The rows that all ranks sent to this one's experts, sorted by expert. Later rows are undefined."""

    rows: Tensor
    scale: Tensor | None  # if the rows are int8
    counts: Tensor  # int64 [this rank's experts]
    way_back: tuple[Tensor, Tensor]  # opaque
    active: Tensor


def dispatch_capacity(
    hardware: Hardware, ranks: int, experts: int, k: int, hidden: int, buffer_mib: int
) -> int:
    """The most tokens that each rank may give `send_to_experts`, or 0 if the operator cannot serve."""
    limits = DISPATCH[hardware]
    if ranks not in limits.ranks or hidden not in limits.hidden or k > MAX_CHOSEN or experts > MAX_EXPERTS:
        return 0
    if ops.plain & {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}:
        return 0
    half = buffer_mib * MIB // 2  # the buffer has two windows
    if hardware == "a2":
        fits = (half - 2 * MIB) // (ranks * min(experts // ranks, k) * 2 * hidden)
    else:
        fits = half // (experts * align(align(2 * hidden, 32) + 64, 512) + (k + 1) * align(2 * hidden, 512))
    return max(min(fits, limits.tokens), 0)


def align(size: int, unit: int) -> int:
    return size + -size % unit


def send_to_experts(
    x: Tensor,
    ids: Tensor,
    active: Tensor,
    experts: int,
    ranks: Communicator,
    hardware: Hardware,
    *,
    quantize: bool,
) -> Arrived:
    """x [T, H] goes to experts `ids` [T, k], of which each rank has an equal run. T is alike on all ranks.

    Only the leading tokens that are `active` travel; the others' results will be undefined.
    """
    rows, scale, assist, counts, senders, *_ = ops.npu_moe_distribute_dispatch_v2(
        x,
        ids,
        ranks.name,
        ranks.size,
        ranks.rank,
        experts,
        x_active_mask=active,
        quant_mode=2 if quantize else 0,
        comm_alg=DISPATCH[hardware].algorithm,
    )
    return Arrived(rows, scale if quantize else None, counts, (assist, senders), active)


def collect_from_experts(
    rows: Tensor, arrived: Arrived, ids: Tensor, weights: Tensor, ranks: Communicator, hardware: Hardware
) -> Tensor:
    """Return the experts' rows to their senders, and sum each token's under its float32 weights [T, k]."""
    return ops.npu_moe_distribute_combine_v2(
        rows,
        ids,
        *arrived.way_back,
        weights,
        ranks.name,
        ranks.size,
        ranks.rank,
        ranks.size * len(arrived.counts),
        x_active_mask=arrived.active,
        comm_alg=DISPATCH[hardware].algorithm,
    )


class Matrix(NamedTuple):
    """The weight [k, n] of a fused product: half, or int8 with float32 scales [n]."""

    weight: Tensor
    scale: Tensor | None
    dtype: torch.dtype  # of the product

    def fuses(self, ranks: int) -> bool:
        plain = ops.plain & {"npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"}
        return not plain and ranks in MATMUL_RANKS and len(self.weight) in MATMUL_DEPTHS

    def keywords(self, token_scale: Tensor | None) -> dict[str, Any]:
        if self.scale is None:
            return {"comm_mode": "aiv"}
        assert token_scale is not None
        scales = {"x1_scale": token_scale[:, None], "x2_scale": self.scale[None]}
        return {"comm_mode": "aiv", "output_dtype": self.dtype, **scales}


def gather_matmul(x: Tensor, token_scale: Tensor | None, w: Matrix, ranks: Communicator) -> Tensor:
    """all_gather(x [rows, k]) @ w, the transfer overlapping the product."""
    return ops.npu_all_gather_base_mm(x, w.weight, ranks.name, ranks.size, **w.keywords(token_scale))[0]


def matmul_scatter(x: Tensor, token_scale: Tensor | None, w: Matrix, ranks: Communicator) -> Tensor:
    """reduce_scatter(x [ranks * rows, k] @ w), likewise."""
    return ops.npu_mm_reduce_scatter_base(x, w.weight, ranks.name, ranks.size, **w.keywords(token_scale))
