"""gloo under the backend name `hccl`. As there, a group takes device tensors only."""

from typing import Any

import torch
import torch.distributed as dist

backends: list["Backend"] = []  # torch holds only their C++ halves


class Backend(dist.ProcessGroupGloo):
    """`on_host` is the same ranks as a group for CPU tensors, which twins find by its name."""

    def __init__(self, options: Any, _: object) -> None:
        place = options.store, options.group_rank, options.group_size
        super().__init__(*place, options.timeout)
        self.on_host = dist.ProcessGroup(*place)
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        self.on_host._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self.comm_name = f"virtual_{len(backends)}"
        torch._C._distributed_c10d._register_process_group(self.comm_name, self.on_host)
        backends.append(self)

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        return self.comm_name


def on_host(boxed: torch.ScriptObject) -> torch.ScriptObject:
    """The group that serves CPU views of this one's operands."""
    backend = dist.ProcessGroup.unbox(boxed)._get_backend(torch.device("npu"))
    return backend.on_host.boxed()


def install() -> None:
    from torch_npu._init.registry import distributed

    distributed._new_process_group_hccl_helper = Backend
