"""Turns a step's inputs into the Batch of the target model and of each draft depth, on the device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers.batch import Batch, HostLengths, StateMetadata, Window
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
        """`tokens` and `rows` are the most that another DP rank has in this step."""
        self.counts, self.width, self.captured, self.profiling = counts, width, captured, profiling
        self.ends = counts  # each request's length after this step
        self.max_tokens_across_dp, self.max_reqs_across_dp = (
            max(int(counts.sum()), tokens),
            max(len(counts), rows),
        )
        self.num_decodes = int((counts <= width).cumprod().sum())
        self.reads: list[tuple[int, bool]] = []  # the arguments of each dense attention call in the last run

    def start_at(self, num_computed_tokens: np.ndarray) -> None:
        self.ends = num_computed_tokens + self.counts

    def at(self, depth: int, by_query: bool = False) -> HostLengths:
        if by_query:
            ends, lengths = np.array(self.at(depth))[:, : None if depth else self.num_decodes]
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
        self,
        inputs: Inputs,
        lengths: Lengths,
        table: Requests,
        first_padding_slot: int,
        causal_mask: Tensor,
        states: StateMetadata | None,
    ) -> None:
        self.inputs, self.lengths = inputs, lengths
        self.first_padding_slot, self.causal_mask = first_padding_slot, causal_mask
        lengths.reads.clear()
        self.block_table, start = (
            table.block_table.index_select(0, inputs.req_index),
            inputs.exact_start(table),
        )
        self.end = start + inputs.count
        self.positions = start[inputs.token_to_req] + inputs.offset
        self.input_ids = table.token_ids[inputs.req_index[inputs.token_to_req], self.positions].long()
        self.target = Batch(
            self.slot_mapping(inputs.token_to_req, self.positions),
            self.block_table,
            inputs.query_ends,
            self.end.int(),
            causal_mask,
            partial(lengths.read, 0),
            lengths.num_decodes,
            max_tokens_across_dp=lengths.max_tokens_across_dp,
            states=states,
            captured=lengths.captured,
            profiling=lengths.profiling,
        )

    def slot_mapping(self, rows: Tensor, positions: Tensor) -> Tensor:
        """A token without a block (padding, or a draft past the length limit) has its own spare slot."""
        blocks = self.block_table[rows, positions // BLOCK_SIZE].long()
        spare = torch.arange(len(rows), device=rows.device) + self.first_padding_slot
        held = positions < self.inputs.capacity[rows]
        return torch.where(held, blocks * BLOCK_SIZE + positions % BLOCK_SIZE, spare)

    def draft(self, depth: int, positions: Tensor) -> Batch:
        """One token a row, `depth` places after the last accepted one."""
        width = self.lengths.width
        rows = torch.arange(len(positions), device=positions.device)
        window_start = (self.end + (depth - width)).clamp(min=0)
        return Batch(
            self.slot_mapping(rows, positions),
            self.block_table,
            (rows + 1).int(),
            (positions + 1).int(),
            self.causal_mask,
            partial(self.lengths.read, depth),
            len(rows),
            window=Window(width, rows * width + positions - window_start),
            max_tokens_across_dp=self.lengths.max_reqs_across_dp,
            captured=self.lengths.captured,
        )
