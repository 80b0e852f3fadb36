"""The worker's half of vLLM's OffloadingConnector. The scheduler's half is vLLM's own, but for its sizes."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.outputs import KVConnectorOutput

from ascend_zoo.runtime.cache.host_cache import HostCache, Transfer


class HostSpec(CPUOffloadingSpec):
    """vLLM's own sums know neither unequal stages nor ranks that keep one copy between them."""

    cpu_info: Any

    @classmethod
    def get_extra_config_keys(cls, extra_config: Any) -> frozenset[str]:
        """vLLM refuses the keys of kv_connector_extra_config that no spec claims."""
        return super().get_extra_config_keys(extra_config) | {"num_cpu_blocks"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.num_chunks = self.extra_config["num_cpu_blocks"]
        self.kv_bytes_per_chunk = self.extra_config["cpu_bytes_to_use"] // self.num_chunks
        self.cpu_info = type(self.cpu_info).from_config(config, self.num_chunks, self.kv_bytes_per_chunk)


class HostSize(NamedTuple):
    chunks: int
    blocks_per_chunk: int

    @classmethod
    def of(cls, config: VllmConfig) -> "HostSize":
        settled = config.kv_transfer_config.kv_connector_extra_config
        return cls(settled["num_cpu_blocks"], settled["blocks_per_chunk"])

    @property
    def blocks(self) -> int:
        return self.chunks * self.blocks_per_chunk


def cpu_block_ids(device: Any, host: Any, blocks_per_chunk: int) -> np.ndarray:
    """A host block for each block of a job. Each cache group has its own chunks, and may start inside one."""
    chunks, slots = host.block_ids.astype(np.int64), []
    for count, first in zip(device.group_sizes, device.block_indices, strict=True):
        if count:
            chunk, place = np.divmod(first % blocks_per_chunk + np.arange(count), blocks_per_chunk)
            slots.append(chunks[chunk] * blocks_per_chunk + place)
            chunks = chunks[chunk[-1] + 1 :]
    return np.concatenate(slots)


class Batch(NamedTuple):
    """A step's jobs in one direction."""

    jobs: Mapping[int, Any]
    transfer: Transfer
    is_load: bool


class Connector:
    """Call `before_step` and `after_step` around every step, an empty one too."""

    def __init__(self, cache: HostCache, blocks_per_chunk: int) -> None:
        self.cache, self.blocks_per_chunk = cache, blocks_per_chunk
        self.under_way: deque[Batch] = deque()
        self.stores: dict[int, Any] = {}  # of blocks that the coming step may yet write
        self.load: Transfer | None = None

    def before_step(self, orders: Any) -> None:
        """The blocks of `jobs_to_flush` have a new owner from this step on."""
        flushed, self.stores = orders.jobs_to_flush or set(), dict(orders.store_jobs)
        self.start({job: self.stores.pop(job) for job in flushed & self.stores.keys()}, is_load=False)
        for batch in self.under_way:
            if not flushed.isdisjoint(batch.jobs):
                self.cache.hold_steps(batch.transfer)
        self.load = self.start(orders.load_jobs, is_load=True)

    def after_step(self) -> KVConnectorOutput | None:
        """Once the step is queued. Returns what has ended since the last call."""
        if self.load:
            self.cache.exchange(self.load)
        self.start(self.stores, is_load=False)
        ended = []
        while self.under_way and self.cache.is_done(self.under_way[0].transfer):
            ended.append(self.under_way.popleft())
        return report(ended) if ended else None

    def start(self, jobs: Mapping[int, Any], *, is_load: bool) -> Transfer | None:
        if not jobs:
            return None
        blocks, slots = [], []
        for job in jobs.values():
            device, host = (job.dst_spec, job.src_spec) if is_load else (job.src_spec, job.dst_spec)
            blocks.append(device.block_ids.astype(np.int64))
            slots.append(cpu_block_ids(device, host, self.blocks_per_chunk))
        begin = self.cache.load if is_load else self.cache.store
        self.under_way.append(Batch(jobs, begin(np.concatenate(blocks), np.concatenate(slots)), is_load))
        return self.under_way[-1].transfer


def report(ended: list[Batch]) -> KVConnectorOutput:
    """The scheduler recomputes a request whose load failed, and forgets the chunks of a failed store."""
    progress = OffloadingWorkerMetadata()
    output = KVConnectorOutput(finished_recving=set(), kv_connector_worker_meta=progress)
    for jobs, transfer, is_load in ended:
        progress.completed_jobs |= dict.fromkeys(jobs, 1)
        requests = {job.req_id for job in jobs.values() if is_load}
        output.finished_recving |= requests
        if transfer.failed:
            progress.failed_jobs.update(jobs)
            output.failed_recving |= requests
        else:
            stats = progress.transfer_stats.load if is_load else progress.transfer_stats.store
            stats.record(transfer.size, time.perf_counter() - transfer.began)
    return output
