"""Routed experts: which rank holds each, and the three exchanges by which tokens reach them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.lora import takes_adapters
from ascend_zoo.layers.moe.lora import PROJECTIONS, ExpertsLowRank, Holding
from ascend_zoo.parallel import Group, pad
from ascend_zoo.parallel.placement import TABLE_ROWS, logical_to_physical
from ascend_zoo.quantization import Expert, Shard, load_experts
from ascend_zoo.quantization.groups import stored_group_size

Exchange = Literal["all_gather", "all_to_all", "fused"]
IMBALANCE = 2  # in an all-to-all, a rank has room for this many times its even share of the rows
Route = Callable[[Tensor], tuple[Tensor, Tensor]]


def choose_exchange(
    hardware: str, ranks: int, held: int, capacity: int, rows: int, captured: bool
) -> Exchange:
    """How tokens reach their experts. All ranks must pass the same arguments, or the collectives hang.

    Each of `ranks` has `held` experts and `rows` tokens, and the fused operators take `capacity` tokens.
    """
    if hardware == "a2":  # a node is a full mesh of 8, in which gathering is cheap
        return "fused" if ranks >= 16 and held <= 24 and rows <= capacity else "all_gather"
    if rows <= capacity:
        return "fused"
    return "all_gather" if captured else "all_to_all"  # a graph cannot wait for all-to-all's counts


def place_experts(count: int, ranks: int) -> list[list[int]]:
    """The logical experts of each rank. If several ranks hold an expert, its tokens go to the first."""
    if ranks > count:  # the later ranks serve attention alone, and hold one idle expert
        return [[rank % count] for rank in range(ranks)]
    return [list(range(count)[Group(rank, ranks).part(count, 1, "experts")]) for rank in range(ranks)]


class Experts(Layer):
    """The ranks of DP x TP each hold some experts or, without expert parallelism, a part of every one.

    All ranks have equally many physical experts; a rank's last may be empty. Operators take physical ids.
    """

    def __init__(self, count: int, hidden: int, width: int, k: int) -> None:
        super().__init__()
        self.count, self.hidden, self.width, self.k = count, hidden, width, k
        self.moe_index = 0  # the model's MoE layers before this one, by which a static expert map lists it
        # The balancer sets this. It gets the slot mapping and the physical ids of this rank's own tokens.
        self.on_routed: Callable[[Tensor, Tensor], None] | None = None

    def can_hold(self, weights: Weights, shared: Sequence[Shard]) -> bool:
        """Whether a shared expert's gate, up and down can be held as further experts, to save launches."""
        mesh, routed = weights.mesh, Shard.whole(weights / "0.gate_proj", self.width, self.hidden)
        is_whole = not (weights.lora or (mesh.layout.expert_parallel and mesh.ep.size > 1))
        alike = all(shard.scheme == routed.scheme and not shard.has_bias for shard in shared)
        if alike and routed.scheme == "W4A16":
            alike = stored_group_size(shared[0]) == stored_group_size(routed)
        return is_whole and alike and shared[0].outputs % self.width == 0

    def load(self, weights: Weights, shared: Sequence[Shard] = ()) -> None:
        """`shared` is cut into experts of the usual width, which come after the routed ones."""
        self.mesh = mesh = weights.mesh
        self.num_shared = shared[0].outputs // self.width if shared else 0
        self.ep = mesh.ep if mesh.layout.expert_parallel else Group()
        self.lora: ExpertsLowRank | None = None
        self.name = weights.name
        table = self.place(weights)
        mine, self.per_rank = table[self.ep.rank], max(map(len, table))
        first = self.ep.rank * self.per_rank
        self.held = range(first, first + len(mine) + self.num_shared)
        self.num_physical = self.ep.size * self.per_rank + self.num_shared
        self.capacity = self.capacity_in(mesh.buffer_mib)
        if self.exchange(1, captured=True) == "fused":
            self.active = weights.put(torch.arange(2 * self.capacity) < self.capacity)

        def holding(ep_rank: int) -> Holding:
            if mesh.layout.expert_parallel:
                return table[ep_rank], slice(0, self.width)
            what = "channels of each expert (without --enable-expert-parallel)"
            return mine, replace(mesh.ep, rank=ep_rank).part(self.width, what=what)

        (_, part), whole = holding(mesh.ep.rank), slice(0, self.hidden)

        def expert(own: Weights) -> Expert:
            return Expert(
                Shard(own / "gate_proj", self.width, self.hidden, part, whole),
                Shard(own / "up_proj", self.width, self.hidden, part, whole),
                Shard(own / "down_proj", self.hidden, self.width, whole, part),
            )

        experts = [expert(weights / number) for number in mine]
        for start in range(0, self.num_shared * self.width, self.width):
            (gate, up, down), cut = shared, slice(start + part.start, start + part.stop)
            experts.append(Expert(replace(gate, rows=cut), replace(up, rows=cut), replace(down, columns=cut)))
        self.method = load_experts(experts)
        for number in set(range(self.count)).difference(mine):
            weights.skip(str(number))
        if takes_adapters(*(weights / 0 / name for name in PROJECTIONS)):
            holdings = list(map(holding, range(mesh.tp.rank, mesh.ep.size, mesh.tp.size)))
            shape = self.count, self.hidden, self.width
            self.lora = ExpertsLowRank(weights, shape, holdings, self.method.alignment)

    def place(self, weights: Weights) -> list[list[int]]:
        """Each rank's logical experts. This also makes the table by which tokens find them."""
        self.logical_to_physical: Tensor | None
        if placement := weights.mesh.placement:
            slots = placement.maps.setdefault(weights.name, placement.first_map(self.moe_index, self.count))
            self.logical_to_physical = weights.put(torch.from_numpy(logical_to_physical(slots)))
            return slots.tolist()
        table, physical_id = place_experts(self.count, self.ep.size), dict[int, int]()
        per_rank = max(map(len, table))
        for rank, own in enumerate(table):
            for at, number in enumerate(own):
                physical_id.setdefault(number, rank * per_rank + at)
        mapping = [physical_id[expert] for expert in range(self.count)]
        in_order = mapping == list(range(self.count))
        self.logical_to_physical = None if in_order else weights.put(torch.tensor(mapping, dtype=torch.int32))
        return table

    def physical_to_logical(self) -> np.ndarray:
        """Under EPLB: the logical expert now in each slot, [ranks, slots]."""
        assert self.mesh.placement
        return self.mesh.placement.maps[self.name]

    def capacity_in(self, buffer_mib: int) -> int:
        """The most tokens that a rank may give the fused exchange, with this HCCL_BUFFSIZE."""
        sizes = self.ep.size, self.num_physical, self.k, self.hidden
        return kernels.dispatch_capacity(self.mesh.layout.hardware, *sizes, buffer_mib)

    def exchange(self, max_tokens_across_dp: int, captured: bool) -> Exchange:
        if self.ep.size == 1 or self.lora:  # only a gather can take each token's adapter along
            return "all_gather"
        hardware, rows = self.mesh.layout.hardware, self.mesh.tp.rows_each(max_tokens_across_dp)
        return choose_exchange(hardware, self.ep.size, self.per_rank, self.capacity, rows, captured)

    @contextmanager
    def as_in_a_large_step(self) -> Iterator[None]:
        """Make small steps use the exchange of large ones, so that the operator trial exercises it."""
        capacity, self.capacity = self.capacity, 0
        try:
            yield
        finally:
            self.capacity = capacity

    def select_experts(
        self, x: Tensor, route: Route, batch: Batch, first_turn: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Routing weights and physical expert ids, both [T, k].

        Under EPLB the tokens take turns among an expert's copies, from `first_turn` on.
        """
        weights, ids = route(x)
        if self.logical_to_physical is None:
            return weights, ids
        if self.mesh.placement is None:
            return weights, self.logical_to_physical.index_select(0, ids.flatten()).view_as(ids)
        if (key := ("turns", first_turn, ids.shape)) not in batch.scratch:
            turns = torch.arange(first_turn, first_turn + len(ids), dtype=ids.dtype, device=ids.device)
            batch.scratch[key] = (turns % TABLE_ROWS)[:, None].expand_as(ids).contiguous()
        return weights, self.logical_to_physical[batch.scratch[key], ids]

    def forward_gathered(self, x: Tensor, route: Route, batch: Batch, *, routes_own_tokens: bool) -> Tensor:
        """The all-gather exchange, over all DP ranks' tokens. TP ranks must still sum the result [T, H].

        A router with adapters `routes_own_tokens`, since it knows only this DP rank's adapters.
        """
        dp, max_tokens_across_dp = self.mesh.dp, batch.max_tokens_across_dp

        def gather(own: Tensor) -> Tensor:
            return dp.all_gather(pad(own, max_tokens_across_dp)) if dp.size > 1 else own

        gathered = gather(x)
        if routes_own_tokens:
            weights, ids = map(gather, self.select_experts(x, route, batch))
        else:  # every rank routes every token, so all must pick the same copies
            weights, ids = self.select_experts(gathered, route, batch)
        if self.on_routed:
            own = ids[dp.rank * max_tokens_across_dp :][: len(x)]
            self.on_routed(batch.slot_mapping, self.mesh.tp.own_rows(own))
        dispatch = partial(kernels.dispatch, ids=ids, experts=self.num_physical, held=self.held)
        rows, scale, counts, order = dispatch(gathered, quantize=self.method.takes_int8 and not self.lora)
        if self.lora:
            slots = dispatch(gather(self.lora.slots_of_tokens(len(x))), quantize=False).rows
            rows = self.lora(self.method, rows, counts, slots)
        else:
            rows = self.method(rows, scale, counts)
        combine = kernels.combine if self.ep.size == 1 else kernels.combine_held
        return dp.reduce_scatter(combine(rows, order, weights))[: len(x)]

    def forward_sent(self, x: Tensor, real: int, route: Route, batch: Batch, exchange: Exchange) -> Tensor:
        """Send this rank's own rows to their experts and back. Rows after the first `real` are padding."""
        each = self.mesh.tp.rows_each(batch.max_tokens_across_dp)
        padded = pad(x, each) if exchange == "fused" else x
        weights, ids = self.select_experts(padded, route, batch, first_turn=self.ep.rank)
        if self.on_routed:
            self.on_routed(batch.slot_mapping, ids[:real])
        if exchange == "all_to_all":
            max_rows = max(IMBALANCE * each, self.ep.size) * self.k
            return self.all_to_all(x, weights, ids, max_rows, batch.profiling)
        # Unmasked padding rows are routed like tokens, so ranks would read experts that no request needs.
        active = self.active[self.capacity - real :][: len(padded)]
        comm = self.mesh.dispatch, self.mesh.layout.hardware
        arrived = kernels.send_to_experts(
            padded, ids, active, self.num_physical, *comm, quantize=self.method.takes_int8
        )
        rows = self.method(arrived.rows, arrived.scale, arrived.counts[: len(self.held)])
        return pad(kernels.collect_from_experts(rows, arrived, ids, weights, *comm)[:real], len(x))

    def all_to_all(self, x: Tensor, weights: Tensor, ids: Tensor, max_rows: int, profiling: bool) -> Tensor:
        """No rank receives over `max_rows` rows at once. If one would, all ranks send in two halves."""
        ranks = self.ep
        if profiling:  # a profiling pass has identical tokens, which would all go to the same few ranks
            ids = torch.arange(ids.numel(), device=x.device).view_as(ids).int() % self.num_physical
        rows, scale, counts, order = kernels.dispatch(
            x, ids, self.num_physical, quantize=self.method.takes_int8
        )
        counts = ranks.all_gather(counts).view(ranks.size, ranks.size, -1)  # [sender, receiver, local expert]
        totals = ranks.read_totals(counts, len(rows))
        if max(map(sum, zip(*totals, strict=True))) > max_rows:
            del rows, scale, order
            halves = slice(0, (len(x) + 1) // 2), slice(len(x) // 2, None)  # an odd middle row is in both
            first, second = (self.all_to_all(x[h], weights[h], ids[h], max_rows, False) for h in halves)
            return torch.cat([first, second[len(x) % 2 :]])
        sent, received = totals[ranks.rank], [sender[ranks.rank] for sender in totals]
        arriving = counts[:, ranks.rank].flatten()
        rows = ranks.all_to_all(rows, sent, received)
        scale = None if scale is None else ranks.all_to_all(scale, sent, received)
        if profiling:  # start-up must measure the most memory that any routing takes
            rows, scale = pad(rows, max_rows), None if scale is None else pad(scale, max_rows)
            arriving = arriving + pad(arriving.new_full((1,), max_rows - sum(received)), len(arriving))
        results = x.new_empty(rows.shape)
        if len(rows):
            local_ids = torch.arange(self.num_physical, device=x.device) % self.per_rank
            # The NPU's vector units sort only floats.
            by_expert = local_ids.float().repeat_interleave(arriving, output_size=len(rows)).argsort()
            scale = None if scale is None else scale.index_select(0, by_expert)
            counts = arriving.view(ranks.size, -1).sum(0)[: len(self.held)]
            results.index_copy_(0, by_expert, self.method(rows.index_select(0, by_expert), scale, counts))
        return kernels.combine(ranks.all_to_all(results[: sum(received)], received, sent), order, weights)
