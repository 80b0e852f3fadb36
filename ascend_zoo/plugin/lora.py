"""Gives each request the version of its LoRA adapter: a hash of the contents that were loaded.

vLLM knows an adapter by its id and path, whose contents can change. It tells the workers of a load through
the executor alone, so the executor keeps the versions, and the scheduler, in the same process, asks it.
"""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from msgspec.structs import replace
from vllm.config import ParallelConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

executors: WeakValueDictionary[int, "LoraExecutor"] = WeakValueDictionary()  # by id(vllm_config)


class LoraExecutor(Executor):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.versions: dict[tuple[int, str], int] = {}  # by the adapter's id and path
        self.requests: WeakSet[Request] = WeakSet()
        executors[id(vllm_config)] = self
        super().__init__(vllm_config, *args, **kwargs)

    def assign_version(self, request: Request) -> None:
        """Use the version as the adapter's id and as the cache salt, so that versions share no blocks."""
        adapter = request.lora_request
        version = 1 + secrets.randbits(60)  # if loading fails, workers refuse this version, and say why
        with suppress(Exception):  # vLLM's executors differ in the type that a worker's error gets
            self.add_lora(adapter)
            version = self.versions[adapter.lora_int_id, adapter.lora_path]
        request.lora_request = replace(adapter, lora_int_id=version)
        request.cache_salt = f"{version}:{request.cache_salt or ''}"
        request.block_hashes.clear()
        request.update_block_hashes()
        self.requests.add(request)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        lora_id, path = key = lora_request.lora_int_id, lora_request.lora_path
        if lora_request.load_inplace or key not in self.versions:
            older = {version for (n, p), version in self.versions.items() if n == lora_id or p == path}
            waiting = {name: version for name, version in self.unfinished() if version in older}
            self.versions[key] = self.collective_rpc("add_adapter", args=(path, waiting))[0]
        return True

    def unfinished(self) -> Iterable[tuple[str, int]]:
        """The id and adapter version of each unfinished request."""
        return ((r.request_id, r.lora_request.lora_int_id) for r in self.requests if not r.is_finished())

    def remove_lora(self, lora_id: int) -> bool:
        removed = {self.versions.pop(key) for key in list(self.versions) if key[0] == lora_id}
        for version in removed.difference(self.versions.values(), dict(self.unfinished()).values()):
            self.collective_rpc("remove_adapter", args=(version,))
        return bool(removed)

    def pin_lora(self, lora_id: int) -> bool:
        versions = [version for (number, _), version in self.versions.items() if number == lora_id]
        return bool(versions) and all(self.collective_rpc("pin_adapter", args=(versions[-1],)))

    def list_loras(self) -> set[int]:
        loaded = self.collective_rpc("list_adapters")[0]
        return {number for (number, _), version in self.versions.items() if version in loaded}


class UniProcLoraExecutor(LoraExecutor, UniProcExecutor): ...


class MultiprocLoraExecutor(LoraExecutor, MultiprocExecutor): ...


BACKENDS: dict[str, type] = {"uni": UniProcLoraExecutor, "mp": MultiprocLoraExecutor}
if find_spec("ray"):  # without Ray, vLLM's module fails to import
    from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

    class RayLoraExecutor(LoraExecutor, RayExecutorV2): ...

    BACKENDS["ray"] = RayLoraExecutor


def choose_executor(parallel: ParallelConfig) -> None:
    chosen = BACKENDS.get(backend := parallel.distributed_executor_backend, backend)
    if chosen not in BACKENDS.values():
        raise ValueError(
            f"ascend-zoo does not support --enable-lora with --distributed-executor-backend {backend}; "
            f"use {', '.join(BACKENDS)}."
        )
    parallel.distributed_executor_backend = chosen
