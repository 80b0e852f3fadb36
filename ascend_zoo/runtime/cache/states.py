"""Where each request's recurrent state is, among the blocks that the scheduler gave it.

A request's *window* is the last 1 + k blocks of each state group's table. A decode stores the state after
its j-th token in place j, and the device notes which place is *live*: rollback is that one number.
A prefill keeps only its final state, in place 0. So an ordinary step copies no state. Two rare things do,
outside the graph:

- Before a step, the live state moves to place 0 if the step could not reach it: the request is new (block 0
  is a zero state), hit the prefix cache, got a new window, or brings fewer tokens than last time.
- After a decode that passed a block's edge, the state at the edge goes to that block, for the prefix cache.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.layers.batch import StateRows
from ascend_zoo.runtime.cache.kv_cache import Caches, blocks_for
from ascend_zoo.runtime.inputs.batches import Lengths
from ascend_zoo.runtime.inputs.requests import Requests
from ascend_zoo.runtime.inputs.staging import Inputs, Plan
from ascend_zoo.runtime.types import Schedule


@dataclass
class Held:
    blocks: np.ndarray  # [groups, columns]. The scheduler frees old columns without telling
    places: int  # how many of the window's places its last step wrote


class States:
    def __init__(self, caches: Caches, table: Requests) -> None:
        self.caches, self.table, self.upload = caches, table, table.device.upload
        self.width, seats = table.options.width, len(table.computed)
        self.held: dict[int, Held] = {}  # by seat
        self.windows = table.computed.new_zeros(seats, caches.groups, self.width)
        self.live = table.computed.new_zeros(seats)

    def update(self, schedule: Schedule) -> None:
        """Take in new blocks, and make the moves that the step needs."""
        size, arrived = self.caches.block_size, {arrival.id for arrival in schedule.arrivals}
        moves = []
        blank: list[int] = []
        for work in schedule.work:
            seat = self.table.by_id[work.id].seat
            pages, *more = work.new_blocks or [[]] * (1 + self.caches.groups)
            blocks, places = np.array(more, np.int64), work.count if work.count <= self.width else 1
            if work.id in arrived:
                assert not work.start % size, "states are kept only at the edges of blocks"
                cached = blocks_for(work.start, size)
                first = blocks[:, [cached - 1]] if cached else np.zeros_like(blocks[:, :1])
                moves.append((seat, first.repeat(self.width, 1), blocks[:, -self.width :]))
                pages = pages[cached:]
            else:
                held = self.held[seat]
                blocks = np.hstack([held.blocks, blocks]) if blocks.size else held.blocks
                if blocks is not held.blocks or places < held.places:
                    moves.append((seat, held.blocks[:, -self.width :], blocks[:, -self.width :]))
            self.held[seat] = Held(blocks, places)
            blank += pages
        if moves:
            seats, old, new = (self.upload(np.array(part)) for part in zip(*moves, strict=True))
            self.copy(pick(old, self.live[seats]), new[..., 0])
            self.windows[seats] = new
            self.live.index_fill_(0, seats, 0)
        if blank:  # a state's bits may read as NaN, which a mask does not cancel
            blocks_to_clear = self.upload(np.array(blank))
            for pool in self.caches.page_pools:
                kernels.write_rows(pool, pool.new_zeros(len(blank), pool.shape[1]), blocks_to_clear)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        sources, targets = sources.flatten(), targets.flatten()
        for pool in self.caches.state_pools:
            kernels.write_rows(pool, pool.index_select(0, sources), targets)

    def rows(self, inputs: Inputs, lengths: Lengths) -> StateRows:
        """The step's view of the states. For decodes alone, all of it is computed on the device."""
        decodes, split = lengths.decodes, int(lengths.counts[: lengths.decodes].sum())
        row, token = (torch.arange(len(x), device=x.device) for x in (inputs.seat, inputs.owner))
        padding, live = inputs.seat == self.table.padding_seat, self.live[inputs.seat]
        spare = (row + self.caches.first_spare_state)[:, None, None]
        windows = torch.where(padding[:, None, None], spare, self.windows[inputs.seat]) * self.caches.stride
        live = torch.where(padding, 0, live)

        kept = torch.cat([token[:split], inputs.query_ends[decodes:] - 1])
        places = torch.cat([inputs.offset[:split], live[decodes:]])
        targets = pick(windows[inputs.owner[kept]], places).T.contiguous()

        tail = self.caches.states[0].tail_shape[0]
        back = torch.arange(-tail, 1, device=row.device)
        offsets = inputs.offset[:, None] + back
        in_tail = len(token) + (inputs.owner[:, None] + 1) * tail + offsets
        prefills = lengths.counts[decodes:]
        return StateRows(
            sources=pick(windows, live).T.contiguous(),
            kept=kept,
            targets=targets,
            taps=torch.where(offsets < 0, in_tail, token[:, None] + back),
            lengths=inputs.count[:decodes].int(),
            slots=targets[:, :split].int(),
            resume=(live[:decodes] + 1).int(),
            chunks=kernels.Chunks.of(prefills, self.upload) if len(prefills) else None,
        )

    def accept(self, inputs: Inputs, accepted: Tensor) -> None:
        """Of each row's drafts, `accepted` [B] stand."""
        place = inputs.count - inputs.drafts + accepted - 1
        self.live[inputs.seat] = torch.where(inputs.count <= self.width, place, 0)

    def keep_edges(self, plan: Plan, ends: np.ndarray) -> None:
        """After the step's launch. `ends` gives each row's true length, were all its drafts to stand."""
        if not self.table.options.prefix_caching:
            return
        size, copies = self.caches.block_size, []
        edges = ends // size * size
        places = edges - (ends - plan.count) - 1
        for row in np.flatnonzero(((places >= 0) & (plan.count <= self.width))[: len(plan.ids)]):
            blocks = self.held[plan.seat[row]].blocks
            source, target = blocks[:, places[row] - self.width], blocks[:, edges[row] // size - 1]
            if source[0] != target[0]:
                copies.append((plan.seat[row], edges[row], source, target))
        if copies:
            seats, edge, sources, targets = (
                self.upload(np.array(part)) for part in zip(*copies, strict=True)
            )
            self.copy(torch.where((self.table.computed[seats] >= edge)[:, None], sources, targets), targets)


def pick(windows: Tensor, places: Tensor) -> Tensor:
    """[rows, groups, width] and a place for each row, to [rows, groups]."""
    return windows.gather(2, places[:, None, None].expand(-1, windows.shape[1], 1))[..., 0]
