"""Turns a step's inputs into the Batch of the target model and of each draft depth, on the device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers.batch import Batch, HostLengths, Window
from ascend_zoo.runtime.inputs.requests import Requests
from ascend_zoo.runtime.inputs.staging import Inputs


class Lengths:
    """The host's lengths, by depth: 0 for the target and the first draft, d for the d-th draft after."""

    def __init__(
        self,
        counts: np.ndarray,
        width: int,
        tokens: int = 0,
        rows: int = 0,
        *,
        captured: bool = False,
        profiling: bool = False,
    ) -> None:
        """`tokens` and `rows` are the most that another replica has in this step."""
        self.counts, self.width, self.captured, self.profiling = counts, width, captured, profiling
        self.ends = counts  # each row's tokens after this step; set it before every run
        self.agreed_tokens, self.agreed_rows = max(int(counts.sum()), tokens), max(len(counts), rows)
        self.decodes = int((counts <= width).cumprod().sum())
        self.reads: list[tuple[int, bool]] = []  # the arguments of each dense attention call in the last run

    def at(self, depth: int, by_query: bool = False) -> HostLengths:
        if by_query:
            ends, lengths = np.array(self.at(depth))[:, : None if depth else self.decodes]
            queries = np.arange(1, ends[-1] + 1)
            cached = np.repeat(lengths - ends, np.diff(ends, prepend=0))
            return HostLengths(queries.tolist(), (cached + queries).tolist())
        if depth == 0:
            return HostLengths(self.counts.cumsum().tolist(), self.ends.tolist())
        windows = self.width * np.arange(1, len(self.counts) + 1)
        return HostLengths(windows.tolist(), np.maximum(self.ends + depth, self.width).tolist())

    def read(self, depth: int, by_query: bool = False) -> HostLengths:
        self.reads.append((depth, by_query))
        return self.at(depth, by_query)


class Batches:
    def __init__(
        self, inputs: Inputs, lengths: Lengths, table: Requests, first_spare_slot: int, causal_mask: Tensor
    ) -> None:
        self.inputs, self.lengths = inputs, lengths
        self.first_spare_slot, self.causal_mask = first_spare_slot, causal_mask
        lengths.reads.clear()
        self.block_table, start = table.block_table.index_select(0, inputs.seat), inputs.true_start(table)
        self.end = start + inputs.count
        self.positions = start[inputs.owner] + inputs.offset
        self.target = Batch(
            self.slots(inputs.owner, self.positions),
            self.block_table,
            inputs.query_ends,
            self.end.int(),
            causal_mask,
            partial(lengths.read, 0),
            lengths.decodes,
            agreed_tokens=lengths.agreed_tokens,
            captured=lengths.captured,
            profiling=lengths.profiling,
        )

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """A token without a block (padding, or a draft past the length limit) has its own spare slot."""
        blocks = self.block_table[rows, positions // BLOCK_SIZE].long()
        spare = torch.arange(len(rows), device=rows.device) + self.first_spare_slot
        held = positions < self.inputs.capacity[rows]
        return torch.where(held, blocks * BLOCK_SIZE + positions % BLOCK_SIZE, spare)

    def draft(self, depth: int, positions: Tensor) -> Batch:
        """One token a row, `depth` places after the last accepted one."""
        width = self.lengths.width
        rows = torch.arange(len(positions), device=positions.device)
        window_start = (self.end + (depth - width)).clamp(min=0)
        return Batch(
            self.slots(rows, positions),
            self.block_table,
            (rows + 1).int(),
            (positions + 1).int(),
            self.causal_mask,
            partial(self.lengths.read, depth),
            len(rows),
            Window(width, rows * width + positions - window_start),
            agreed_tokens=self.lengths.agreed_rows,
            captured=self.lengths.captured,
        )
