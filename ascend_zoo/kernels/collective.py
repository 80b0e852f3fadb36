"""Operators that communicate: the MoE dispatch and combine, and matmuls fused with a collective."""

from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ascend_zoo.kernels.host.collective import DISPATCH, MATMUL_K_SIZES, MATMUL_RANKS, MAX_EXPERTS, MAX_TOPK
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


class Received(NamedTuple):
    """The tokens sent to this rank's experts, sorted by expert. Rows past sum(counts) are undefined."""

    rows: Tensor
    scale: Tensor | None  # if the rows are int8
    counts: Tensor  # int64 [this rank's experts]
    combine_info: tuple[Tensor, Tensor]  # opaque: tells the combine operator where each row came from
    active: Tensor  # bool [T]: which of this rank's own tokens were sent


def dispatch_capacity(
    hardware: Hardware, ranks: int, experts: int, k: int, hidden: int, buffer_mib: int
) -> int:
    """The most tokens that each rank may give `send_to_experts`, or 0 if the operator cannot be used."""
    limits = DISPATCH[hardware]
    if ranks not in limits.ranks or hidden not in limits.hidden or k > MAX_TOPK or experts > MAX_EXPERTS:
        return 0
    if ops.plain & {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}:
        return 0
    window = buffer_mib * MIB // 2  # HCCL splits its buffer in two windows. The formulas are the vendor's.
    if hardware == "a2":
        fits = (window - 2 * MIB) // (ranks * min(experts // ranks, k) * 2 * hidden)
    else:
        fits = window // (experts * align(align(2 * hidden, 32) + 64, 512) + (k + 1) * align(2 * hidden, 512))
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
) -> Received:
    """Send each token of x [T, H] to its experts `ids` [T, k]. Every rank must pass the same T.

    Each rank holds an equal, contiguous range of the experts. Only the tokens marked in `active` [T] are
    sent, and they must come first. The results of the other tokens are undefined.
    """
    rows, scale, assist_info, counts, recv_counts, *_ = ops.npu_moe_distribute_dispatch_v2(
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
    return Received(rows, scale if quantize else None, counts, (assist_info, recv_counts), active)


def collect_from_experts(
    rows: Tensor, received: Received, ids: Tensor, weights: Tensor, ranks: Communicator, hardware: Hardware
) -> Tensor:
    """Send the experts' outputs back, and sum each token's k outputs with its float32 weights [T, k]."""
    return ops.npu_moe_distribute_combine_v2(
        rows,
        ids,
        *received.combine_info,
        weights,
        ranks.name,
        ranks.size,
        ranks.rank,
        ranks.size * len(received.counts),
        x_active_mask=received.active,
        comm_alg=DISPATCH[hardware].algorithm,
    )


class Matrix(NamedTuple):
    """The weight [k, n] of a matmul fused with a collective: half, or int8 with float32 scales [n]."""

    weight: Tensor
    scale: Tensor | None
    dtype: torch.dtype  # of the matmul's output

    def fuses(self, ranks: int) -> bool:
        """Whether `gather_matmul` and `matmul_scatter` take this weight and this number of ranks."""
        plain = ops.plain & {"npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"}
        return not plain and ranks in MATMUL_RANKS and len(self.weight) in MATMUL_K_SIZES

    def kwargs(self, token_scale: Tensor | None) -> dict[str, Any]:
        if self.scale is None:
            return {"comm_mode": "aiv"}
        assert token_scale is not None
        scales = {"x1_scale": token_scale[:, None], "x2_scale": self.scale[None]}
        return {"comm_mode": "aiv", "output_dtype": self.dtype, **scales}


def gather_matmul(x: Tensor, token_scale: Tensor | None, w: Matrix, ranks: Communicator) -> Tensor:
    """all_gather(x [rows, k]) @ w, with the transfer overlapping the matmul."""
    return ops.npu_all_gather_base_mm(x, w.weight, ranks.name, ranks.size, **w.kwargs(token_scale))[0]


def matmul_scatter(x: Tensor, token_scale: Tensor | None, w: Matrix, ranks: Communicator) -> Tensor:
    """reduce_scatter(x [ranks * rows, k] @ w), with the transfer overlapping the matmul."""
    return ops.npu_mm_reduce_scatter_base(x, w.weight, ranks.name, ranks.size, **w.kwargs(token_scale))
