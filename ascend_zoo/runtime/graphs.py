"""Decode steps as graphs: for each padded batch size, one for each way to pick tokens."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

from ascend_zoo.runtime.device import Graph
from ascend_zoo.runtime.heads.sampler import PICKS, Pick
from ascend_zoo.runtime.inputs.batches import Lengths
from ascend_zoo.runtime.inputs.staging import Inputs, Plan, Staging
from ascend_zoo.runtime.step import Outputs, Step
from ascend_zoo.runtime.types import Options


def graph_sizes(options: Options) -> list[int]:
    """By default 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... and always the largest batch that can decode."""
    most, sizes = options.most_decodes, options.graph_sizes
    if sizes is None:
        sizes = [1, 2, 4, 8, *(base << shift for shift in range(most.bit_length()) for base in (16, 24))]
    return sorted({min(size, most) for size in sizes} - {0})


class Captured(NamedTuple):
    inputs: Inputs
    lengths: Lengths
    graphs: dict[Pick, Graph[Outputs]]

    def replay(self, pick: Pick) -> Outputs:
        lists = {read: self.lengths.at(*read).kv_lengths for read in set(self.lengths.reads)}
        return self.graphs[pick].replay([lists[read] for read in self.lengths.reads])


class Graphs:
    def __init__(self, step: Step, staging: Staging) -> None:
        self.step, self.staging, self.options = step, staging, step.table.options
        self.sizes = graph_sizes(self.options)
        self.captured: dict[int, Captured] = {}

    def capture(self, *, warm_up: bool = False) -> None:
        """Largest first, so that the smaller ones fit in the memory that it leaves in the pool."""
        table, width = self.step.table, self.options.width
        picks: tuple[Pick, ...] = PICKS if self.step.model.model.is_last else ("greedy",)  # no sampler there
        for size in reversed(self.sizes):
            plan = Plan.of((), table, padding=[width] * size)
            inputs, lengths = self.staging.views(plan), Lengths(plan.count, width, captured=True)
            self.staging.send(plan)
            if warm_up:  # CANN loads a kernel on its first use, which a capture may not do
                for pick in picks:
                    self.step(inputs, lengths, pick)
            graphs = {pick: table.device.capture(partial(self.step, inputs, lengths, pick)) for pick in picks}
            self.captured[size] = Captured(inputs, lengths, graphs)

    def find(self, rows: int) -> Captured | None:
        """The smallest graph that holds a decode step."""
        index = bisect_left(self.sizes, rows)
        return self.captured[self.sizes[index]] if index < len(self.sizes) else None
