"""What to change in a launch that does not fit. Each change is planned in full before it is advised."""

import json
import math
import shlex
from collections.abc import Callable, Iterator

from ascend_zoo.cli.doctor.fit import Fit
from ascend_zoo.cli.doctor.host import GIB
from ascend_zoo.parallel import Layout
from ascend_zoo.plugin.config.settings import Settings

Flags = list[str]
MAX_PERCENT = 95  # the highest --gpu-memory-utilization to advise
BATCHES = ((64, 4096), (16, 2048), (4, 512))  # --max-num-seqs and --max-num-batched-tokens


class Advice:
    """`replan(flags)` plans the launch with `flags` appended, and returns None if that is refused."""

    def __init__(self, fit: Fit, replan: Callable[[Flags], Fit | None]) -> None:
        self.fit, self.replan = fit, replan

    def __call__(self) -> str:
        """The changes that make the launch fit, as text. The cheapest is first and more hardware is last."""
        fit, ways = self.fit, dict[str, Iterator[Flags]]()
        if is_plannable(fit) and not fit.planner.missing_devices():
            ways = {
                "A shorter context": shorter_context(fit),
                "Smaller batches": self.smaller_batches(),
                "A smaller cache": smaller_cache(fit),
                "More of each device": higher_utilization(fit),
            }
        ways["Another layout"] = self.layouts(lambda layout: layout.ranks <= fit.layout.ranks)
        if len(ways) > 1:
            ways["int8 caches"] = int8_caches(fit)
        ways["More devices"] = self.layouts(lambda layout: layout.ranks > fit.layout.ranks)
        found = {title: next(filter(self.works, candidates), None) for title, candidates in ways.items()}
        fixes = [f"{title}: `{shlex.join(flags)}`." for title, flags in found.items() if flags]
        text = " ".join(["Add one of these.", *fixes]) if fixes else "No change of flags was found that fits."
        if (free := min(fit.machine.free[: fit.layout.ranks], default=math.inf)) < fit.planner.budget:
            return f"Other processes leave only {free / GIB:.2f} GiB free; end them. {text}"
        return text

    def works(self, flags: Flags) -> bool:
        other = self.replan(flags)
        return other is not None and other.works()

    def smaller_batches(self) -> Iterator[Flags]:
        """Smaller batch limits, first alone and then together with the longest context that would fit."""
        fit, options, stage = self.fit, self.fit.options, self.fit.tightest
        if stage.weights + stage.communication >= fit.budget(fit.layout):
            return
        sizes = dict.fromkeys(
            (min(requests, options.max_requests), min(tokens, options.max_tokens))
            for requests, tokens in BATCHES
        )
        sizes.pop((options.max_requests, options.max_tokens), None)
        batches = [
            ["--max-num-seqs", str(requests), "--max-num-batched-tokens", str(tokens)]
            for requests, tokens in sizes
        ]
        if -fit.spare(fit.layout, stage) < stage.buffers + stage.activations + stage.graphs:
            yield from batches
        for flags in [] if any(shorter_context(fit)) else batches:
            if other := self.replan(flags):
                yield from ([*flags, *context] for context in shorter_context(other))

    def layouts(self, wanted: Callable[[Layout], bool]) -> Iterator[Flags]:
        fit, planner = self.fit, self.fit.planner
        if fit.machine.devices and planner.missing_devices() and wanted(fit.layout):
            yield planner.flags_for(fit.layout)
        budget = planner.budget
        for layout in planner.layouts_that_fit(
            lambda each: wanted(each) and not planner.need(each).shortfall(budget)
        ):
            if layout != fit.layout:
                yield planner.flags_for(layout)


def is_plannable(fit: Fit) -> bool:
    """Whether the model can be sharded in this layout, within the operators' limits."""
    try:
        return bool(fit.stages(fit.layout))
    except ValueError:
        return False


def shorter_context(fit: Fit) -> Iterator[Flags]:
    room = fit.budget(fit.layout) - 2 * fit.margin  # twice, as the allocator's rounding moves with the length
    longest = min(stage.longest(room - stage.total) for stage in fit.stages(fit.layout))
    if 0 < longest < fit.options.max_length and not fit.given_cache(fit.tightest):
        yield ["--max-model-len", str(longest)]


def smaller_cache(fit: Fit) -> Iterator[Flags]:
    stage = fit.tightest
    room = fit.budget(fit.layout) - fit.margin - stage.total
    if fit.given_cache(stage) and room > 0:
        if fit.config.cache_config.num_gpu_blocks_override:
            yield ["--num-gpu-blocks-override", str(room // stage.caches.block_bytes)]
        else:
            yield ["--kv-cache-memory-bytes", str(room)]


def higher_utilization(fit: Fit) -> Iterator[Flags]:
    needed = fit.budget(fit.layout) - fit.spare(fit.layout, fit.tightest) + fit.margin
    if fit.machine.devices and (percent := math.ceil(100 * needed / fit.machine.memory)) <= MAX_PERCENT:
        yield ["--gpu-memory-utilization", str(percent / 100)]


def int8_caches(fit: Fit) -> Iterator[Flags]:
    """vLLM keeps only the last --additional-config, so this one holds the launch's other keys too."""
    is_sparse = hasattr(fit.config.model_config.hf_text_config, "index_topk")
    if is_sparse and not Settings.read(fit.config.additional_config).int8_caches:
        yield ["--additional-config", json.dumps(fit.additional_config | {"enable_sparse_c8": True})]
