"""The worker's half of --kv-transfer-config: offloading, disaggregation, or both."""

import time
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from ascend_zoo.checkpoint.files.sources import Tensors
from ascend_zoo.parallel import Group, Mesh
from ascend_zoo.plugin.kv.config import MOONCAKE, OFFLOADING, Disaggregation, connectors, read_keys
from ascend_zoo.plugin.kv.identity import identify
from ascend_zoo.plugin.kv.leases import Rank
from ascend_zoo.plugin.kv.mooncake import ALIGNMENT, Mooncake, engine_class
from ascend_zoo.plugin.kv.offload import HostSize, Offloader
from ascend_zoo.plugin.kv.reader import Reader
from ascend_zoo.runtime.cache import host_cache, remote
from ascend_zoo.runtime.cache.kv_cache import KVCache
from ascend_zoo.runtime.device import Device, Npu

REST_SECONDS = 0.01


def device_bytes(config: VllmConfig, caches: KVCache) -> int:
    """What the connectors take of a device's memory. Raises if they cannot serve these caches."""
    size, by_name = 0, connectors(config)
    if OFFLOADING in by_name:
        size += host_cache.device_bytes(caches, HostSize.of(config).blocks)
    if MOONCAKE in by_name:
        remote.describe(caches, Group())
        staging = remote.staging_bytes(caches) if by_name[MOONCAKE].kv_role == "kv_consumer" else 0
        size += 2 * (ALIGNMENT + staging)  # staged heads are joined in a temporary of up to that size
    return size


class Connectors:
    """Make it before the weights load, to fail early, and `start` it once the cache is allocated."""

    offloader: Offloader | None = None
    reader: Reader | None = None
    own: Rank | None = None  # a prefiller's
    was_idle = False

    def __init__(self, config: VllmConfig, device: Device, mesh: Mesh, files: Tensors) -> None:
        self.config, self.device, self.mesh, self.by_name = config, device, mesh, connectors(config)
        self.alignment = ALIGNMENT if MOONCAKE in self.by_name else 1  # that the cache must have
        if MOONCAKE in self.by_name:
            self.settings = read_keys(Disaggregation, self.by_name[MOONCAKE])
            self.protocol = self.settings.protocol(on_npu=isinstance(device, Npu))
            engine_class(self.protocol)
            self.model = identify(config.model_config, files)

    def start(self, caches: KVCache) -> None:
        tp = self.mesh.tp
        if OFFLOADING in self.by_name:
            size = HostSize.of(self.config)
            cache = host_cache.HostCache(caches, self.device, tp, size.blocks)
            self.offloader = Offloader(cache, size.blocks_per_chunk)
        if MOONCAKE not in self.by_name:
            return
        own = Rank("", self.model, remote.describe(caches, tp))
        if self.by_name[MOONCAKE].kv_role == "kv_consumer":
            rank = self.config.parallel_config.data_parallel_index * tp.size + tp.rank
            self.reader = Reader(caches, self.device, own, rank, self.settings, self.protocol)
        else:
            self.mooncake = Mooncake(self.protocol, [caches.buffer])
            own.peer, self.own = self.mooncake.name, own

    def handshake(self) -> dict[tuple[int, int], Rank] | None:
        """Every rank poses as the first stage's, since the offloading connector refuses any other."""
        rank = self.mesh.pp.rank * self.mesh.tp.size + self.mesh.tp.rank
        return {(0, rank): self.own} if self.own else None

    def before_step(self, metadata: Any) -> None:
        if self.offloader:  # first, since a read must wait for the stores that this makes steps wait for
            self.offloader.before_step(offloading_part(metadata))
        if self.reader:
            self.reader.before_step(metadata.metadata[0] if self.offloader else metadata)

    def after_step(self, *, is_idle: bool) -> KVConnectorOutput | None:
        offloaded = self.offloader.after_step() if self.offloader else None
        if MOONCAKE not in self.by_name:
            return offloaded
        self.rest(is_idle)
        # Without an output, vLLM would not ask a prefiller's connector for the leases that have ended.
        output = self.reader.after_step() if self.reader else KVConnectorOutput()
        if self.offloader:
            offloaded = offloaded or KVConnectorOutput(finished_recving=set())
            output.finished_recving = offloaded.finished_recving.union(output.finished_recving or ())
            output.failed_recving |= offloaded.failed_recving
            parts = output.kv_connector_worker_meta, offloaded.kv_connector_worker_meta
            output.kv_connector_worker_meta = MultiKVConnectorWorkerMetadata(parts)
        return output

    def rest(self, is_idle: bool) -> None:
        """vLLM runs empty steps while it waits for a transfer. On a CPU they would take half of its speed."""
        if is_idle and self.was_idle and self.mesh.dp.size == 1 and not isinstance(self.device, Npu):
            (self.reader.news.wait if self.reader else time.sleep)(REST_SECONDS)
        self.was_idle = is_idle


def offloading_part(metadata: Any) -> Any:
    """MultiConnector's metadata, to the workers and from them, has a part for each connector."""
    return metadata.metadata[-1] if hasattr(metadata, "metadata") else metadata
