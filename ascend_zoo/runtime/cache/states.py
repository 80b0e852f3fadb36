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
from ascend_zoo.layers.batch import StateMetadata
from ascend_zoo.runtime.cache.kv_cache import KVCache, blocks_for
from ascend_zoo.runtime.inputs.batches import Lengths
from ascend_zoo.runtime.inputs.requests import Requests
from ascend_zoo.runtime.inputs.staging import Inputs, Plan
from ascend_zoo.runtime.types import Schedule


@dataclass
class Held:
    blocks: np.ndarray  # [groups, columns]. The scheduler frees old columns without telling
    places: int  # how many of the window's places its last step wrote


class States:
    def __init__(self, caches: KVCache, table: Requests) -> None:
        self.caches, self.table, self.upload = caches, table, table.device.upload
        self.width, req_indices = table.options.decode_query_len, len(table.num_computed_tokens)
        self.held: dict[int, Held] = {}  # by req_index
        self.windows = table.num_computed_tokens.new_zeros(req_indices, caches.num_state_groups, self.width)
        self.live = table.num_computed_tokens.new_zeros(req_indices)

    def update(self, schedule: Schedule) -> None:
        """Take in new blocks, and make the moves that the step needs."""
        size, arrived = self.caches.block_size, {new.id for new in schedule.new_requests}
        moves = []
        blank: list[int] = []
        for item in schedule.scheduled:
            req_index = self.table.by_id[item.id].req_index
            pages, *more = item.new_blocks or [[]] * (1 + self.caches.num_state_groups)
            blocks, places = np.array(more, np.int64), item.count if item.count <= self.width else 1
            if item.id in arrived:
                assert not item.start % size, "states are kept only at the edges of blocks"
                cached = blocks_for(item.start, size)
                first = blocks[:, [cached - 1]] if cached else np.zeros_like(blocks[:, :1])
                moves.append((req_index, first.repeat(self.width, 1), blocks[:, -self.width :]))
                pages = pages[cached:]
            else:
                held = self.held[req_index]
                blocks = np.hstack([held.blocks, blocks]) if blocks.size else held.blocks
                if blocks is not held.blocks or places < held.places:
                    moves.append((req_index, held.blocks[:, -self.width :], blocks[:, -self.width :]))
            self.held[req_index] = Held(blocks, places)
            blank += pages
        if moves:
            req_indices, old, new = (self.upload(np.array(part)) for part in zip(*moves, strict=True))
            self.copy(pick(old, self.live[req_indices]), new[..., 0])
            self.windows[req_indices] = new
            self.live.index_fill_(0, req_indices, 0)
        if blank:  # a state's bits may read as NaN, which a mask does not cancel
            blocks_to_clear = self.upload(np.array(blank))
            for region in self.caches.regions["full"]:
                kernels.write_rows(region, region.new_zeros(len(blank), region.shape[1]), blocks_to_clear)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        sources, targets = sources.flatten(), targets.flatten()
        for region in self.caches.regions["state"]:
            kernels.write_rows(region, region.index_select(0, sources), targets)

    def metadata(self, inputs: Inputs, lengths: Lengths) -> StateMetadata:
        """The step's view of the states. For decodes alone, all of it is computed on the device."""
        decodes, split = lengths.num_decodes, int(lengths.counts[: lengths.num_decodes].sum())
        row, token = (torch.arange(len(x), device=x.device) for x in (inputs.req_index, inputs.token_to_req))
        padding, live = inputs.req_index == self.table.padding_req_index, self.live[inputs.req_index]
        spare = (row + self.caches.first_padding_state)[:, None, None]
        windows = (
            torch.where(padding[:, None, None], spare, self.windows[inputs.req_index]) * self.caches.stride
        )
        live = torch.where(padding, 0, live)

        kept = torch.cat([token[:split], inputs.query_ends[decodes:] - 1])
        places = torch.cat([inputs.offset[:split], live[decodes:]])
        targets = pick(windows[inputs.token_to_req[kept]], places).T.contiguous()

        tail = self.caches.tail.row_shape[0]
        back = torch.arange(-tail, 1, device=row.device)
        offsets = inputs.offset[:, None] + back
        in_tail = len(token) + (inputs.token_to_req[:, None] + 1) * tail + offsets
        prefills = lengths.counts[decodes:]
        return StateMetadata(
            read_indices=pick(windows, live).T.contiguous(),
            stored_tokens=kept,
            write_indices=targets,
            conv_indices=torch.where(offsets < 0, in_tail, token[:, None] + back),
            decode_lengths=inputs.count[:decodes].int(),
            decode_indices=targets[:, :split].int(),
            num_accepted_tokens=(live[:decodes] + 1).int(),
            chunks=kernels.Chunks.of(prefills, self.upload) if len(prefills) else None,
        )

    def accept(self, inputs: Inputs, accepted: Tensor) -> None:
        """Of each row's drafts, `accepted` [B] stand."""
        place = inputs.count - inputs.num_drafts + accepted - 1
        self.live[inputs.req_index] = torch.where(inputs.count <= self.width, place, 0)

    def save_at_block_edges(self, plan: Plan, ends: np.ndarray) -> None:
        """After the step's launch. `ends` gives each row's true length, were all its drafts to stand."""
        if not self.table.options.prefix_caching:
            return
        size, copies = self.caches.block_size, []
        edges = ends // size * size
        places = edges - (ends - plan.count) - 1
        for row in np.flatnonzero(((places >= 0) & (plan.count <= self.width))[: len(plan.ids)]):
            blocks = self.held[plan.req_index[row]].blocks
            source, target = blocks[:, places[row] - self.width], blocks[:, edges[row] // size - 1]
            if source[0] != target[0]:
                copies.append((plan.req_index[row], edges[row], source, target))
        if copies:
            req_indices, edge, sources, targets = (
                self.upload(np.array(part)) for part in zip(*copies, strict=True)
            )
            self.copy(
                torch.where((self.table.num_computed_tokens[req_indices] >= edge)[:, None], sources, targets),
                targets,
            )


def pick(windows: Tensor, places: Tensor) -> Tensor:
    """[rows, groups, width] and a place for each row, to [rows, groups]."""
    return windows.gather(2, places[:, None, None].expand(-1, windows.shape[1], 1))[..., 0]
