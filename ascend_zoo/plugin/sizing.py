"""Before any worker starts: choose a layout if none is given, or refuse one that cannot work."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Literal, NamedTuple

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.log import logger
from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.plugin.models import plan_models
from ascend_zoo.plugin.ranks import given_layout
from ascend_zoo.plugin.settings import on_command_line
from ascend_zoo.runtime.device import Device, generation, npu
from ascend_zoo.runtime.memory import Need
from ascend_zoo.runtime.types import Options

ROOM = 0.9  # a layout that we propose leaves a tenth of the budget for activations and graphs
SIZES = (1, 2, 4, 8, 16, 32, 64)


class Host(NamedTuple):
    devices: int
    memory: int  # of one device
    hardware: Literal["a2", "a3"]


def describe_npus() -> Host:
    return Host(
        npu().device_count(),
        npu().get_device_properties(0).total_memory,
        generation(npu().get_device_name(0)),
    )


@cache
def this_host() -> Host | None:
    """None on a CPU. Asking starts the device, which takes memory and rules out a fork, so a child asks."""
    if current_platform.device_type != "npu":
        return None
    if npu().is_initialized():
        return describe_npus()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(describe_npus).result()


def flags(layout: Layout) -> str:
    sizes = {"data": layout.dp, "pipeline": layout.pp, "tensor": layout.tp}
    words = [f"--{name}-parallel-size {size}" for name, size in sizes.items() if size > 1 or name == "tensor"]
    return " ".join(words + ["--enable-expert-parallel"] * layout.expert_parallel)


@dataclass
class Judge:
    config: VllmConfig
    options: Options
    host: Host | None

    @property
    def budget(self) -> int:
        if self.host is None:
            return Device().free_bytes()
        return int(self.host.memory * self.config.cache_config.resolved_gpu_memory_utilization)

    def need(self, layout: Layout) -> Need:
        """Of the fullest stage. A split that is impossible raises ValueError."""
        meshes = (Mesh.of(layout, stage * layout.tp) for stage in range(layout.pp))
        needs = (plan_models(self.config, self.options, mesh).need for mesh in meshes)
        return max(needs, key=lambda need: need.weights + need.cache)

    def working(self, given: Layout, *, any_length: bool) -> Iterator[Layout]:
        """Tensor-parallel layouts with room to spare, smallest first."""
        least = 0.0  # a bound on all ranks' weights together, which saves planning hopeless sizes
        for size in SIZES:
            if least / size > self.budget:
                continue
            spread = self.config.model_config.is_moe and size > 1
            layout = replace(given, tp=size, dp=1, pp=1, stage_layers=(), expert_parallel=spread)
            try:
                need = self.need(layout)
            except ValueError:
                continue
            least = least or need.weights * size
            if need.weights + need.cache * (not any_length) <= ROOM * self.budget:
                yield layout

    def advice(self, given: Layout) -> str:
        found = list(islice(self.working(given, any_length=False), 2))
        if not found:
            return ""
        return (
            " Layouts that work: "
            + "; ".join(f"{flags(layout)} ({layout.ranks} devices)" for layout in found)
            + "."
        )


def settle_layout(config: VllmConfig, options: Options) -> None:
    parallel, model, host = config.parallel_config, config.model_config, this_host()
    given, judge = given_layout(config, host.hardware if host else "a2"), Judge(config, options, host)
    if host is None and given.ranks == 1:
        return  # nothing to choose, and the worker checks the fit
    try:
        fault = judge.need(given).shortfall(judge.budget)
    except CheckpointError:
        raise
    except ValueError as error:
        fault = f"{error}."
    if host and not parallel.use_ray:
        local = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
        if local > host.devices:
            fault = f"It needs {local} devices on this host, and {host.devices} are visible."
    if not fault:
        return
    chosen = (
        parallel.world_size_across_dp > 1
        or on_command_line("--tensor-parallel-size")
        or on_command_line("-tp")
    )
    if host and not chosen:
        # At full length if that fits somewhere. Otherwise, unless a length was asked for, at any length.
        for any_length in (False, True)[: 1 + (model.original_max_model_len is None)]:
            layout = next(judge.working(given, any_length=any_length), None)
            if layout and layout.ranks <= host.devices:
                adopt(config, layout, any_length)
                return
        fault += f" It fits no layout on the {host.devices} visible devices."
    raise ValueError(f"Cannot start with {flags(given)}. {fault}{judge.advice(given)}")


def adopt(config: VllmConfig, layout: Layout, any_length: bool) -> None:
    parallel = config.parallel_config
    parallel.tensor_parallel_size = parallel.world_size = layout.tp
    parallel.enable_expert_parallel = layout.expert_parallel
    if layout.tp > 1 and parallel.distributed_executor_backend == "uni":
        parallel.distributed_executor_backend = "mp"
    if any_length:
        config.model_config.original_max_model_len = -1  # vLLM then takes the longest that fits
    shorter = " --max-model-len -1" * any_length
    logger.info("The model does not fit one NPU as it is, so starting with %s%s", flags(layout), shorter)
