"""Records the residual stream after each attention and MLP, so that a gate can tell where a fault begins."""

from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor

from ascend_zoo.runtime.runner import Runner


class Tracer:
    """For one request at a time, on every rank. A graph's replay runs no hook, so graphs rest meanwhile."""

    def __init__(self, runner: Runner, first: int, stride: int) -> None:
        self.runner, self.first, self.stride = runner, first, stride
        self.streams: dict[int, dict[int, list[float]]] = defaultdict(dict)  # by position and stage
        self.graph_sizes, runner.graphs.sizes = runner.graphs.sizes, []
        self.decoder = runner.step.model.model
        self.hooks = [self.decoder.register_forward_pre_hook(self.enter)]
        for number, block in zip(self.decoder.stage, self.decoder.layers, strict=True):
            norm: Any = block.post_attention_layernorm
            self.hooks.append(norm.register_forward_hook(partial(self.after_attention, number)))
            self.hooks.append(block.register_forward_hook(partial(self.after_mlp, number)))

    def enter(self, _: Any, inputs: tuple[Any, ...]) -> None:
        _, positions, batch = inputs
        wanted = (positions >= self.first) & (batch.slots < self.runner.caches.first_spare_slot)
        self.positions, self.rows = positions.tolist(), wanted.cpu().nonzero()[:, 0].tolist()

    def after_attention(self, number: int, _: Any, __: Any, result: tuple[Any, Tensor]) -> None:
        self.keep(2 * number, result[1])

    def after_mlp(self, number: int, _: Any, __: Any, result: tuple[Tensor, Tensor]) -> None:
        self.keep(2 * number + 1, result[0] + result[1])

    def keep(self, stage: int, stream: Tensor) -> None:
        """A rejected draft's position comes again, and the later value stands."""
        whole = self.decoder.sequence.all_gather(stream, len(self.positions)).cpu().float()
        whole = whole.nan_to_num(1e30, 1e30, -1e30)
        for row in self.rows:
            self.streams[self.positions[row]][stage] = whole[row, :: self.stride].tolist()

    def stop(self) -> dict[int, list[list[float]]]:
        """By position, this rank's layers in order. JSON has no NaN, so that became a huge number."""
        for hook in self.hooks:
            hook.remove()
        self.runner.graphs.sizes = self.graph_sizes
        return {position: list(stages.values()) for position, stages in self.streams.items()}
