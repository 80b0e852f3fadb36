"""The real ProcessGroupHCCL, with a gloo group of the same ranks that moves the values."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

on_host_groups: dict[str, dist.ProcessGroup] = {}  # by the name of the group that each doubles


def exec_timeout() -> timedelta:
    """How long a device waits in a collective for the others. HCCL takes 0 to mean for ever."""
    seconds = float(os.environ.get("VIRTUAL_NPU_HCCL_SECONDS") or os.environ.get("HCCL_EXEC_TIMEOUT", 1836))
    return timedelta(seconds=seconds) if seconds else timedelta.max


def host_double(options: Any) -> dist.ProcessGroup:
    place = dist.PrefixStore("values", options.store), options.group_rank, options.group_size
    group, gloo = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(*place, options.timeout)
    backend._set_default_timeout(min(options.timeout, exec_timeout()))
    group._register_backend(torch.device("cpu"), gloo, backend)
    group._set_default_backend(gloo)
    return group


def on_host(boxed: torch.ScriptObject) -> torch.ScriptObject:
    """The group that serves CPU views of this one's operands."""
    return on_host_groups[dist.ProcessGroup.unbox(boxed).group_name].boxed()


def install() -> None:
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL
    from torch_npu._init.registry import distributed

    make, name_of = distributed._new_process_group_hccl_helper, ProcessGroupHCCL.get_hccl_comm_name

    def make_both(options: Any, hccl_options: Any) -> Any:
        on_host_groups[options.group_id] = host_double(options)
        return make(options, hccl_options)

    def get_hccl_comm_name(backend: Any, *args: Any, **kwargs: Any) -> str:
        """The twins of fused operators find the gloo group under the communicator's name."""
        name = name_of(backend, *args, **kwargs)
        torch._C._distributed_c10d._unregister_process_group(name)
        torch._C._distributed_c10d._register_process_group(name, on_host_groups[backend.options.group_id])
        return name

    distributed._new_process_group_hccl_helper = make_both
    ProcessGroupHCCL.get_hccl_comm_name = get_hccl_comm_name
