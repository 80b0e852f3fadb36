"""Records the residual stream after each attention and MLP, so that a gate can tell where a fault begins."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ascend_zoo.runtime.runner import Runner


class Tracer:
    """Traces one request at a time, on every rank. Graphs are off meanwhile, since a replay runs no hook."""

    def __init__(self, runner: Runner, first: int, stride: int) -> None:
        """Keeps the positions from `first` on, and every `stride`-th channel of each."""
        self.caches, self.first, self.stride = runner.caches, first, stride
        self.streams: dict[int, dict[int, list[float]]] = defaultdict(dict)  # by position, then by depth
        self.undo = ExitStack()
        self.undo.enter_context(runner.graphs.paused())
        self.undo.enter_context(runner.layers[""].register_forward_pre_hook(self.note_positions))
        for hook in runner.step.model.watch_residual_stream(self.keep):
            self.undo.enter_context(hook)

    def note_positions(self, _: Any, inputs: tuple[Any, ...]) -> None:
        _, positions, batch, _ = inputs
        wanted = (positions >= self.first) & (batch.slot_mapping < self.caches.first_padding_slot)
        self.positions, self.rows = positions.tolist(), wanted.cpu().nonzero()[:, 0].tolist()

    def keep(self, depth: int, stream: Tensor) -> None:
        """A rejected draft's position is later overwritten. NaN becomes 1e30, since JSON cannot hold it."""
        values = stream.cpu().float().nan_to_num(1e30, 1e30, -1e30)
        for row in self.rows:
            self.streams[self.positions[row]][depth] = values[row, :: self.stride].tolist()

    def stop(self) -> dict[int, list[list[float]]]:
        """Stop tracing. Returns, for each position, the residual stream after each of this rank's layers."""
        self.undo.close()
        return {position: list(depths.values()) for position, depths in self.streams.items()}
