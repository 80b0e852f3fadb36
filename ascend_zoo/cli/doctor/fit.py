"""Whether a launch fits its devices, and by how much it misses."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.cli.doctor.host import GIB, Machine
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.plugin.planner.planning import Planning
from ascend_zoo.plugin.planner.sizing import LayoutPlanner, flags
from ascend_zoo.plugin.worker.models import Models
from ascend_zoo.runtime.memory.footprint import Footprint
from ascend_zoo.runtime.memory.profiling import cpu_cache_bytes

PARTS = ("weights", "buffers", "communication", "activations", "graphs", "rounding")
MARGIN = GIB // 2  # an allowance for the vendor's workspaces, which are unknown


class Fit:
    def __init__(
        self, config: Any, machine: Machine, planning: Planning, additional_config: dict[str, Any]
    ) -> None:
        """`additional_config` is the user's own, from which advice builds a new --additional-config."""
        self.additional_config = {k: v for k, v in additional_config.items() if k != "given_flags"}
        self.config, self.machine, self.planning = config, machine, planning
        self.planner = LayoutPlanner(config, planning.host)
        self.options, self.layout = self.planner.options, self.planner.layout
        self.footprints: dict[Layout, list[Footprint]] = {}
        # Under --max-model-len -1, vLLM shortens requests until one fits.
        self.any_length = config.model_config.original_max_model_len == -1
        self.length = BLOCK_SIZE if self.any_length else self.options.max_length

    @property
    def unsharded(self) -> Models:
        """The models as a single rank would hold them, with every expert and layer."""
        return self.planner.stages(Layout(hardware=self.layout.hardware))[0]

    def stages(self, layout: Layout) -> list[Footprint]:
        if layout not in self.footprints:
            stages = [
                models.footprint(self.config, self.options, Mesh.of(layout, stage * layout.tp))
                for stage, models in enumerate(self.planner.stages(layout))
            ]
            if not self.machine.devices:
                stages = [replace(stage, communication=0, graphs=0, rounding=0) for stage in stages]
            self.footprints[layout] = stages
        return self.footprints[layout]

    def budget(self, layout: Layout) -> int:
        """The bytes that a worker may use. An explicit cache size overrides --gpu-memory-utilization."""
        machine = self.machine
        if not machine.devices:
            return self.planner.budget // layout.ranks
        allowed = machine.memory if self.given_cache(self.stages(layout)[0]) else self.planner.budget
        return min([allowed, *machine.free[: layout.ranks]])

    def given_cache(self, stage: Footprint) -> int | None:
        cache = self.config.cache_config
        return stage.given_cache(cache.num_gpu_blocks_override, cache.kv_cache_memory_bytes)

    def spare(self, layout: Layout, stage: Footprint) -> int:
        """The bytes left after the model and its cache: the given size, or else one request's worth."""
        cache = self.given_cache(stage) or stage.min_cache_bytes(self.length)
        return self.budget(layout) - stage.total - cache

    @property
    def tightest(self) -> Footprint:
        return min(self.stages(self.layout), key=lambda stage: self.spare(self.layout, stage))

    @property
    def margin(self) -> int:
        return min(MARGIN, self.budget(self.layout) // 100)

    def works(self) -> bool:
        """Whether doctor would pass its layout and memory without a warning."""
        if self.planning.fault or self.planner.missing_devices():
            return False
        stage = self.tightest
        holds_a_request = (self.given_cache(stage) or math.inf) >= stage.min_cache_bytes(self.length)
        return holds_a_request and self.spare(self.layout, stage) >= self.margin

    def examine(self, report: Report, advice: Callable[[], str]) -> None:
        layout = self.layout
        try:
            stage = self.tightest
        except CheckpointError:
            raise
        except ValueError as error:  # an impossible split, or an operator's limit
            report.fail("launch", "layout", f"{flags(layout)}: {error}.", advice())
            return
        if fault := self.planner.missing_devices():
            report.fail("launch", "layout", fault, advice())
        else:
            text = f"{flags(layout)}: the largest step and decode are within every operator's limits."
            report.ok("launch", "layout", text)
        report.memory = self.figures(stage)
        self.check_memory(stage, report, advice)

    def figures(self, stage: Footprint) -> dict[str, int]:
        budget, stages = self.budget(self.layout), self.stages(self.layout)
        caches = [self.given_cache(each) or max(budget - each.total, 0) for each in stages]
        if not self.machine.devices and not self.given_cache(stage):
            caches = list(map(min, caches, (cpu_cache_bytes(each.caches) for each in stages)))
        length = self.options.max_length
        if self.any_length:
            length = max(min(length, *map(Footprint.longest, stages, caches)), BLOCK_SIZE)
        tokens = min(each.tokens(cache, length) for each, cache in zip(stages, caches, strict=True))
        return {part: getattr(stage, part) for part in PARTS} | {
            "cache": caches[[each is stage for each in stages].index(True)],
            "budget": budget,
            "cache_tokens": tokens,
            "longest_request": length,
        }

    def check_memory(self, stage: Footprint, report: Report, advice: Callable[[], str]) -> None:
        figures, spare = report.memory, self.spare(self.layout, stage)
        parts = " + ".join(f"{figures[part] / GIB:.2f} {part}" for part in PARTS)
        is_share = self.machine.devices and figures["budget"] == self.planner.budget
        allowed = "that --gpu-memory-utilization allows " if is_share else ""
        text = f"Of the {figures['budget'] / GIB:.2f} GiB {allowed}on each device, {parts}"
        least = stage.min_cache_bytes(self.length)
        if (given := self.given_cache(stage)) and given < least:
            text = f"The cache is given {given:,} bytes, and one request needs {least:,}."
            remedy = f"Give --kv-cache-memory-bytes {least}, or lower --max-model-len."
            report.fail("launch", "memory", text, remedy)
        elif spare < 0:
            text += f" + {(given or least) / GIB:.2f} cache"
            text += "" if given else f" for one request of {self.length:,} tokens"
            text = f"It does not fit, by {-spare / GIB:.2f} GiB a device. {text}."
            report.fail("launch", "memory", text, advice())
        elif self.planning.fault and not self.planner.missing_devices():
            report.fail("launch", "memory", self.planning.fault, advice())
        else:
            tokens, length = figures["cache_tokens"], figures["longest_request"]
            holder = "It" if self.layout.dp == 1 else f"Each of the {self.layout.dp} replicas"
            text += f" leave {figures['cache'] / GIB:.2f} for the cache. {holder} holds {tokens:,} tokens,"
            text += f" which is {tokens / length:.1f} requests of the full {length:,}."
            if spare < self.margin:
                text += f" Only {spare / GIB:.2f} GiB is spare, and the vendor's workspaces are not counted."
                report.warn("launch", "memory", text, "If start-up then stops, lower --max-model-len.")
            else:
                report.ok("launch", "memory", text)
