"""Twins of the operators that communicate. They take a gloo group's name for the HCCL communicator's."""

from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_zoo.kernels.host.checks import HALF, as_dtype, documented, implemented, operand, proven
from ascend_zoo.kernels.host.maths import quantize_rows, scaled_matmul
from ascend_zoo.kernels.host.twin import Result, Results, Unused, twin

MATMUL_RANKS = (2, 4, 8)
MATMUL_K_SIZES = range(256, 65535)
MAX_EXPERTS, MAX_TOPK = 1024, 16


class DispatchLimits(NamedTuple):
    algorithm: str
    ranks: range | tuple[int, ...]
    hidden: range
    tokens: int  # on each rank


DISPATCH: dict[Literal["a2", "a3"], DispatchLimits] = {
    "a2": DispatchLimits("fullmesh", (*range(2, 9), 16, 32, 64, 128, 256), range(32, 7169, 32), 256),
    "a3": DispatchLimits("", range(2, 769), range(1024, 8193), 512),
}


def _group(name: Any, size: int) -> dist.ProcessGroup:
    group = dist.distributed_c10d._resolve_process_group(name)
    documented(group.size() == size, "the world size must be the group's")
    return group


def _all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = x.new_empty(group.size() * len(x), *x.shape[1:])
    dist.all_gather_single(gathered, x.contiguous(), group)
    return gathered


def _reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    own = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_single(own, x, group=group)
    return own


def _check_exchange(
    ids: Tensor, active: Tensor | None, hidden: int, ranks: int, rank: int, experts: int, algorithm: str
) -> int:
    """Returns how many rows a rank may receive."""
    tokens, k = operand("expert_ids", ids, (None, None), torch.int32, strided=True).shape
    implemented(active is not None, "x_active_mask must be given")
    operand("x_active_mask", active, (tokens,), torch.bool, strided=True)
    limits = next((each for each in DISPATCH.values() if each.algorithm == algorithm), None)
    implemented(limits, "comm_alg must be 'fullmesh' for A2 or '' for A3")
    assert limits
    documented(ranks in limits.ranks and 0 <= rank < ranks, f"ep_world_size must be in {limits.ranks}")
    documented(hidden in limits.hidden, f"the hidden size must be in {limits.hidden}")
    documented(tokens <= limits.tokens, f"a rank must have at most {limits.tokens} tokens")
    documented(k <= min(MAX_TOPK, experts), "a token must have at most 16 experts")
    documented(experts <= MAX_EXPERTS and experts % ranks == 0, "ranks must divide at most 1024 experts")
    return tokens * ranks * min(experts // ranks, k)


def _dispatch(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    x_active_mask: Tensor,
    quant_mode: int,
) -> tuple[Tensor | None, ...]:
    group, local, k = _group(group_ep, ep_world_size), moe_expert_num // ep_world_size, expert_ids.shape[1]
    documented(group.rank() == ep_rank_id, "ep_rank_id must be the rank in the group")
    documented((x_active_mask[:-1] >= x_active_mask[1:]).all(), "active tokens must come first")
    x, ids, active = (_all_gather(each, group) for each in (x, expert_ids, x_active_mask))
    documented(ids.min() >= 0 and ids.max() < moe_expert_num, "expert ids must be below moe_expert_num")
    documented(ids.sort().values.diff().all(), "a token's experts must be distinct")
    experts, pairs = ids.flatten().sort(stable=True)
    own = (experts // local == ep_rank_id) & active[pairs // k]
    experts, pairs = experts[own] % local, pairs[own]

    rows = x.new_full((len(x) * min(local, k), x.shape[1]), torch.nan)
    rows[: len(pairs)] = x[pairs // k]
    rows, scale = quantize_rows(rows) if quant_mode else (rows, None)
    # The vendor's assist_info is opaque. This one lists each row's index among all ranks' (token, k) pairs.
    assist = torch.full((len(rows) * 128,), -1)
    assist[: len(pairs)] = pairs
    senders = (experts * ep_world_size + pairs // expert_ids.numel()).bincount(minlength=moe_expert_num)
    return rows, scale, assist, experts.bincount(minlength=local), senders.cumsum(0), None, None


@twin(_dispatch)
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Unused = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Unused = None,
    elastic_info: Unused = None,
    performance_info: Unused = None,
    group_tp: Unused = "",
    tp_world_size: Unused = 0,
    tp_rank_id: Unused = 0,
    expert_shard_type: Unused = 0,
    shared_expert_num: Unused = 1,
    shared_expert_rank_num: Unused = 0,
    quant_mode: int = 0,
    global_bs: Unused = 0,
    expert_token_nums_type: Unused = 1,
    comm_alg: str = "",
    zero_expert_num: Unused = 0,
    copy_expert_num: Unused = 0,
    const_expert_num: Unused = 0,
    y_dtype: Unused = None,
    x_dtype: Unused = None,
    scales_dtype: Unused = None,
) -> Results:
    hidden = operand("x", x, (len(expert_ids), None), *HALF, strided=True).shape[1]
    rows = _check_exchange(
        expert_ids, x_active_mask, hidden, ep_world_size, ep_rank_id, moe_expert_num, comm_alg
    )
    documented(quant_mode in (0, 2), "quant_mode must be 0 or 2")
    return (
        Result((rows, hidden), torch.int8 if quant_mode else x.dtype),
        Result((rows,), torch.float32),
        Result((rows * 128,), torch.int32),
        Result((moe_expert_num // ep_world_size,), torch.int64),
        Result((moe_expert_num,), torch.int32),
        Result((0,), torch.int32),
        Result((rows,), torch.float32),
    )


def _combine(
    expand_x: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    x_active_mask: Tensor,
) -> Tensor:
    count = int(ep_send_counts[-1])
    pairs = torch.zeros(ep_world_size * expert_scales.numel(), expand_x.shape[1])
    pairs[assist_info_for_combine[:count]] = expand_x[:count].float()
    own = _reduce_scatter(pairs, _group(group_ep, ep_world_size))
    sums = (expert_scales[:, None] @ own.unflatten(0, expert_scales.shape))[:, 0]
    return sums.where(x_active_mask[:, None], torch.nan)


@twin(_combine)
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Unused = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Unused = None,
    shared_expert_x: Unused = None,
    elastic_info: Unused = None,
    ori_x: Unused = None,
    const_expert_alpha_1: Unused = None,
    const_expert_alpha_2: Unused = None,
    const_expert_v: Unused = None,
    performance_info: Unused = None,
    group_tp: Unused = "",
    tp_world_size: Unused = 0,
    tp_rank_id: Unused = 0,
    expert_shard_type: Unused = 0,
    shared_expert_num: Unused = 1,
    shared_expert_rank_num: Unused = 0,
    global_bs: Unused = 0,
    comm_quant_mode: Unused = 0,
    comm_alg: str = "",
    zero_expert_num: Unused = 0,
    copy_expert_num: Unused = 0,
    const_expert_num: Unused = 0,
) -> Results:
    hidden = expand_x.shape[-1]
    rows = _check_exchange(
        expert_ids, x_active_mask, hidden, ep_world_size, ep_rank_id, moe_expert_num, comm_alg
    )
    operand("expand_x", expand_x, (rows, hidden), *HALF)
    operand("assist_info_for_combine", assist_info_for_combine, (rows * 128,), torch.int32)
    operand("ep_send_counts", ep_send_counts, (moe_expert_num,), torch.int32)
    operand("expert_scales", expert_scales, expert_ids.shape, torch.float32)
    return Result((len(expert_ids), hidden), expand_x.dtype)


def _check_matmul(
    x: Tensor, w: Tensor, ranks: int, scales: tuple[Tensor | None, ...], dtype: Any, mode: str | None
) -> torch.dtype:
    """Returns the output's type."""
    m, k = operand("input", x, (None, None), *HALF, torch.int8).shape
    n = operand("x2", w, (k, None), x.dtype, strided=True).shape[1]
    proven(ranks in MATMUL_RANKS, "world_size must be 2, 4 or 8")
    documented(k in MATMUL_K_SIZES, "k must be from 256 to 65534")
    implemented(mode == "aiv", "comm_mode must be 'aiv'")
    if x.dtype != torch.int8:
        documented(all(scale is None for scale in scales), "a float product must have no scales")
        return x.dtype
    operand("x1_scale", scales[0], (m, 1), torch.float32)
    operand("x2_scale", scales[1], (1, n), torch.float32)
    return as_dtype(dtype) or torch.bfloat16


def _gather_matmul(
    input: Tensor, x2: Tensor, hcom: str, world_size: int, x1_scale: Tensor | None, x2_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    group = _group(hcom, world_size)
    gathered = _all_gather(input, group)
    token_scale = None if x1_scale is None else _all_gather(x1_scale, group)
    return scaled_matmul(gathered, x2, token_scale, x2_scale), gathered


@twin(_gather_matmul)
def npu_all_gather_base_mm(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Unused = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: Unused = 0,
    gather_output: Unused = True,
    comm_turn: Unused = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Results:
    dtype = _check_matmul(input, x2, world_size, (x1_scale, x2_scale), output_dtype, comm_mode)
    rows = world_size * len(input)
    return Result((rows, x2.shape[1]), dtype), Result((rows, len(x2)), input.dtype)


def _matmul_scatter(
    input: Tensor, x2: Tensor, hcom: str, world_size: int, x1_scale: Tensor | None, x2_scale: Tensor | None
) -> Tensor:
    return _reduce_scatter(scaled_matmul(input, x2, x1_scale, x2_scale), _group(hcom, world_size))


@twin(_matmul_scatter)
def npu_mm_reduce_scatter_base(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: Unused = "sum",
    bias: Unused = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: Unused = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Results:
    dtype = _check_matmul(input, x2, world_size, (x1_scale, x2_scale), output_dtype, comm_mode)
    documented(len(input) % world_size == 0, "world_size must divide the rows")
    return Result((len(input) // world_size, x2.shape[1]), dtype)
