"""Joins a worker to the other ranks, and sees that none outlives a failure of another."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import init_distributed_environment
from vllm.distributed.utils import get_pp_indices
from vllm.platforms import current_platform

from ascend_zoo.log import logger
from ascend_zoo.parallel import Group, Layout, Mesh
from ascend_zoo.parallel import mesh as meshes
from ascend_zoo.plugin.settings import Settings

Method = TypeVar("Method", bound=Callable[..., Any])
GRACE_SECONDS = 10  # in an orderly shutdown, this process has ended by then


class Ranks(NamedTuple):
    mesh: Mesh
    replicas: Group  # the data-parallel group again, on the host
    results: Group  # the pipeline's group again, for the way back
    peers: Group  # under --enable-lora, the ranks of this replica, on the host


def given_layout(config: VllmConfig, hardware: Literal["a2", "a3"]) -> Layout:
    """Replicas of a model without experts share nothing, so each is a layout of its own."""
    parallel, depth = config.parallel_config, config.model_config.hf_text_config.num_hidden_layers
    stages = [
        get_pp_indices(depth, rank, parallel.pipeline_parallel_size)
        for rank in range(parallel.pipeline_parallel_size)
    ]
    if any(start == end for start, end in stages):
        raise ValueError(f"A pipeline stage would have none of the {depth} layers; use fewer stages")
    return Layout(
        tp=parallel.tensor_parallel_size,
        dp=parallel.data_parallel_size if config.model_config.is_moe else 1,
        pp=len(stages),
        expert_parallel=parallel.enable_expert_parallel,
        sequence_parallel=Settings.read(config.additional_config).enable_flashcomm1,
        hardware=hardware,
        stage_layers=tuple(end - start for start, end in stages),
    )


def device_index(config: VllmConfig, local_rank: int) -> int:
    """Under DP and Ray, vLLM assigns physical devices; torch numbers the visible ones from 0."""
    if (assigned := config.parallel_config.assigned_physical_gpu_ids) is None:
        return local_rank
    visible = os.environ.get(current_platform.device_control_env_var)
    return (
        [int(name) for name in visible.split(",")].index(assigned[local_rank])
        if visible
        else assigned[local_rank]
    )


def join(worker: Any, hardware: Literal["a2", "a3"]) -> Ranks:
    """vLLM makes the world, on the host, since its executors build their queues on it."""
    layout, parallel = given_layout(worker.vllm_config, hardware), worker.parallel_config
    if layout.ranks == 1:
        return Ranks(Mesh.of(layout), Group(), Group(), Group())
    address = worker.distributed_init_method
    init_distributed_environment(parallel.world_size, worker.rank, address, worker.local_rank, "gloo")
    rank, backend = dist.get_rank(), current_platform.dist_backend
    if layout.dp > 1 or parallel.nnodes > 1:
        watch_neighbour()
    return Ranks(
        Mesh.of(layout, rank, backend),
        meshes.join(layout, meshes.AXES["dp"], rank, "gloo"),
        meshes.join(layout, meshes.AXES["pp"], rank, backend),
        meshes.join(layout, meshes.AXES["pp"] + meshes.AXES["tp"], rank, "gloo")
        if worker.vllm_config.lora_config
        else Group(),
    )


def watch_neighbour() -> None:
    """vLLM watches only the workers that one process started. So each rank waits on the next for a
    message that never comes: the wait fails when that rank's process ends, and the end goes round."""
    group: Any = dist.new_group(timeout=timedelta(days=36500))
    neighbour = (dist.get_rank() + 1) % dist.get_world_size()

    def watch() -> None:
        with suppress(RuntimeError):
            dist.recv(torch.zeros(1), neighbour, group)
        time.sleep(GRACE_SECONDS)
        logger.error("Rank %d has ended, so this one ends too", neighbour)
        os._exit(1)

    threading.Thread(target=watch, daemon=True, name="neighbour").start()


def fatal(method: Method) -> Method:
    """vLLM only logs an error on a rank that does not reply, and the others would wait for it for ever."""

    @wraps(method)
    def guarded(worker: Any, *args: Any) -> Any:
        try:
            return method(worker, *args)
        except Exception:
            if worker.ranks.mesh.layout.ranks == 1:
                raise
            logger.exception("This rank failed, so it ends")
            os._exit(1)

    return cast(Method, guarded)
