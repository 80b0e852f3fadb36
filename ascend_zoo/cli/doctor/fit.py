"""Whether a launch fits its devices, by how much it misses, and what would fit."""

import math
from dataclasses import replace
from typing import Any

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.cli.doctor.host import GIB, Machine
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.plugin.models import Models
from ascend_zoo.plugin.offload import HostSize
from ascend_zoo.plugin.planning import Planning
from ascend_zoo.plugin.sizing import Judge, flags
from ascend_zoo.runtime.footprint import Footprint
from ascend_zoo.runtime.host_cache import device_bytes
from ascend_zoo.runtime.memory import modest_cache_bytes

PARTS = ("weights", "buffers", "communication", "activations", "graphs", "rounding")
MOST_UTILIZATION = 0.95
MARGIN = GIB // 2  # an allowance for the vendor's workspaces, which are unknown


class Fit:
    def __init__(
        self, config: Any, machine: Machine, planning: Planning, additional_config: dict[str, Any]
    ) -> None:
        """`additional_config` is as it was typed."""
        self.additional_config = additional_config
        self.config, self.machine, self.planning = config, machine, planning
        self.judge = Judge(config, planning.host)
        self.options, self.layout = self.judge.options, self.judge.layout
        self.footprints: dict[Layout, list[Footprint]] = {}
        # Under --max-model-len -1, vLLM shortens requests until one fits.
        self.any_length = config.model_config.original_max_model_len == -1
        self.length = BLOCK_SIZE if self.any_length else self.options.max_length

    @property
    def whole(self) -> Models:
        """The models on one rank, since any rank of several lacks the others' experts and layers."""
        return self.judge.stages(Layout(hardware=self.layout.hardware))[0]

    def stages(self, layout: Layout) -> list[Footprint]:
        if layout not in self.footprints:
            stages = []
            for stage, models in enumerate(self.judge.stages(layout)):
                weights = [size for _, loader in models.loaders for size in loader.weights.allocated]
                parts = models.target, models.proposer, weights, self.options
                footprint = Footprint.of(*parts, Mesh.of(layout, stage * layout.tp))
                if self.config.kv_transfer_config:
                    footprint.buffers += device_bytes(footprint.caches, HostSize.of(self.config).slots)
                if not self.machine.devices:
                    footprint = replace(footprint, communication=0, graphs=0, rounding=0)
                stages.append(footprint)
            self.footprints[layout] = stages
        return self.footprints[layout]

    def budget(self, layout: Layout) -> int:
        """As the worker has it. A cache of a given size is bound only by the device."""
        machine = self.machine
        if not machine.devices:
            return self.judge.budget // layout.ranks
        allowed = machine.memory if self.given_cache(self.stages(layout)[0]) else self.judge.budget
        return min([allowed, *machine.free[: layout.ranks]])

    def given_cache(self, stage: Footprint) -> int | None:
        cache = self.config.cache_config
        blocks = cache.num_gpu_blocks_override
        return blocks * stage.caches.block_bytes if blocks else cache.kv_cache_memory_bytes

    def spare(self, layout: Layout, stage: Footprint) -> int:
        """What is left beside the smallest cache that will do."""
        return self.budget(layout) - stage.total - (self.given_cache(stage) or stage.least_cache(self.length))

    def fits(self, layout: Layout) -> bool:
        need = self.judge.need(layout)
        hopeless = need.weights + need.cache > (self.machine.memory or self.judge.budget)
        return not hopeless and all(self.spare(layout, stage) >= 0 for stage in self.stages(layout))

    def advice(self) -> str:
        return self.judge.advice(self.fits) or "No tensor-parallel layout fits as it is."

    def examine(self, report: Report) -> None:
        layout = self.layout
        try:
            stages = self.stages(layout)
        except CheckpointError:
            raise
        except ValueError as error:  # an impossible split, or an operator's limit
            report.fail("launch", "layout", f"{flags(layout)}: {error}.", self.advice())
            return
        if fault := self.judge.missing_devices():
            remedy = f"Spread it over hosts (docs/parallelism.md), or use another layout. {self.advice()}"
            report.fail("launch", "layout", fault, remedy)
        else:
            text = f"{flags(layout)}: the largest step and decode are within every operator's limits."
            report.ok("launch", "layout", text)
        stage = min(stages, key=lambda stage: self.spare(layout, stage))
        report.memory = self.figures(stage)
        self.judge_memory(stage, report)

    def figures(self, stage: Footprint) -> dict[str, int]:
        budget, stages = self.budget(self.layout), self.stages(self.layout)
        caches = [self.given_cache(each) or max(budget - each.total, 0) for each in stages]
        if not self.machine.devices and not self.given_cache(stage):
            caches = [
                min(cache, modest_cache_bytes(each.caches))
                for cache, each in zip(caches, stages, strict=True)
            ]
        length = self.options.max_length
        if self.any_length:
            length = max(min(length, *map(Footprint.longest, stages, caches)), BLOCK_SIZE)
        return {part: getattr(stage, part) for part in PARTS} | {
            "cache": caches[[each is stage for each in stages].index(True)],
            "budget": budget,
            "cache_tokens": min(
                each.tokens(cache, length) for each, cache in zip(stages, caches, strict=True)
            ),
            "longest_request": length,
        }

    def judge_memory(self, stage: Footprint, report: Report) -> None:
        figures, spare = report.memory, self.spare(self.layout, stage)
        parts = " + ".join(f"{figures[part] / GIB:.2f} {part}" for part in PARTS)
        text = f"Of {figures['budget'] / GIB:.2f} GiB on each device, {parts}"
        least = stage.least_cache(self.length)
        if (given := self.given_cache(stage)) and given < least:
            text = f"The cache is given {given:,} bytes, and one request needs {least:,}."
            report.fail(
                "launch", "memory", text, f"Give --kv-cache-memory-bytes {least}, or lower --max-model-len."
            )
        elif spare < 0:
            text += f" + {(given or least) / GIB:.2f} cache"
            text += "" if given else f" for one request of {self.length:,} tokens"
            text = f"It does not fit, by {-spare / GIB:.2f} GiB a device. {text}."
            report.fail("launch", "memory", text, " ".join([*self.easements(stage, -spare), self.advice()]))
        elif self.planning.fault and not self.judge.missing_devices():
            report.fail("launch", "memory", self.planning.fault, self.advice())
        else:
            text += f" leave {figures['cache'] / GIB:.2f} for the cache: {figures['cache_tokens']:,} tokens"
            text += f", in requests of up to {figures['longest_request']:,}."
            if spare < min(MARGIN, figures["budget"] // 100):
                text += f" Only {spare / GIB:.2f} GiB is spare, and the vendor's workspaces are not counted."
                report.warn("launch", "memory", text, "If start-up then stops, lower --max-model-len.")
            else:
                report.ok("launch", "memory", text)

    def easements(self, stage: Footprint, missing: int) -> list[str]:
        """What would make this very layout fit. Each alone is enough."""
        machine, budget, found = self.machine, self.budget(self.layout), []
        margin = min(MARGIN, budget // 100)
        if self.given_cache(stage):
            return ["Give the cache less."]
        if machine.devices and budget < self.judge.budget:
            found.append(f"Other processes leave only {budget / GIB:.2f} GiB free; end them.")
        elif machine.devices and (share := (budget + missing + margin) / machine.memory) <= MOST_UTILIZATION:
            found.append(f"It fits with --gpu-memory-utilization {math.ceil(share * 100) / 100}.")
        stages = self.stages(self.layout)
        if longest := min(each.longest(budget - margin - each.total) for each in stages):
            found.append(f"It fits with --max-model-len {longest}.")
        elif missing < stage.buffers + stage.activations + stage.graphs:
            found.append("A lower --max-num-seqs or --max-num-batched-tokens frees buffers and activations.")
        return found
