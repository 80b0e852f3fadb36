"""Joins a worker to the other ranks."""

import os
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import init_distributed_environment
from vllm.distributed.utils import get_pp_indices
from vllm.platforms import current_platform

from ascend_zoo.parallel import ALONE, Group, Hardware, Layout, Mesh
from ascend_zoo.parallel import mesh as meshes
from ascend_zoo.plugin.config.settings import Settings
from ascend_zoo.plugin.platform import START_UP_SECONDS
from ascend_zoo.plugin.worker.failures import watch_neighbour


class Ranks(NamedTuple):
    mesh: Mesh
    replicas: Group  # the data-parallel group again, on the host
    results: Group  # the pipeline's group again, for the way back
    peers: Group  # under --enable-lora, the ranks of this replica, on the host
    everyone: Group  # on the host, and patient enough to wait for another host's download


def given_layout(config: VllmConfig, hardware: Hardware) -> Layout:
    """Replicas of a model without experts share nothing, so each is a layout of its own."""
    parallel, depth = config.parallel_config, config.model_config.hf_text_config.num_hidden_layers
    pp = parallel.pipeline_parallel_size
    stages = [get_pp_indices(depth, rank, pp) for rank in range(pp)]
    if any(start == end for start, end in stages):
        raise ValueError(f"A pipeline stage would have none of the {depth} layers; use fewer stages")
    return Layout(
        tp=parallel.tensor_parallel_size,
        dp=parallel.data_parallel_size if config.model_config.is_moe else 1,
        pp=pp,
        expert_parallel=parallel.enable_expert_parallel,
        sequence_parallel=Settings.read(config.additional_config).enable_flashcomm1,
        hardware=hardware,
        stage_layers=tuple(end - start for start, end in stages) if pp > 1 else (),
    )


def device_index(config: VllmConfig, local_rank: int) -> int:
    """Under DP and Ray, vLLM assigns physical devices; torch numbers the visible ones from 0."""
    if (assigned := config.parallel_config.assigned_physical_gpu_ids) is None:
        return local_rank
    if visible := os.environ.get(current_platform.device_control_env_var):
        return [int(name) for name in visible.split(",")].index(assigned[local_rank])
    return assigned[local_rank]


def join(worker: Any, hardware: Hardware) -> Ranks:
    """vLLM makes the world, on the host, since its executors build their queues on it."""
    layout, parallel = given_layout(worker.vllm_config, hardware), worker.parallel_config
    if layout.ranks == 1:
        return Ranks(Mesh.of(layout), ALONE, ALONE, ALONE, ALONE)
    seconds = parallel.distributed_timeout_seconds
    timeout, on_host = (
        None if seconds is None else timedelta(seconds=seconds),
        parallel.cpu_distributed_timeout,
    )
    address = worker.distributed_init_method
    init_distributed_environment(
        parallel.world_size, worker.rank, address, worker.local_rank, "gloo", timeout
    )
    rank, backend = dist.get_rank(), current_platform.dist_backend
    if layout.dp > 1 or parallel.nnodes > 1:
        watch_neighbour()
    return Ranks(
        Mesh.of(layout, rank, backend, timeout),
        meshes.join(layout, "dp", rank, "gloo", timeout=on_host),
        meshes.join(layout, "pp", rank, backend, timeout=timeout),
        meshes.join(layout, "replica", rank, "gloo", timeout=on_host)
        if worker.vllm_config.lora_config
        else ALONE,
        meshes.join(layout, "all", rank, "gloo", timeout=timeout or timedelta(seconds=START_UP_SECONDS)),
    )


def wait_for(everyone: Group) -> None:
    try:
        if everyone.size > 1:
            dist.barrier(everyone.handle)
    except RuntimeError as error:
        raise ConnectionError(
            f"Another rank ended while starting, or took too long ({str(error)[:200]}). See that rank's log, "
            "or raise --distributed-timeout-seconds."
        ) from error
