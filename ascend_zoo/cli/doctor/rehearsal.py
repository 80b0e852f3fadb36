"""One rank of a rehearsal: the launch's first layers, with random weights, in the real runtime on an NPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_zoo.cli.doctor.comparison import Comparer, row_error
from ascend_zoo.cli.doctor.random_weights import RandomWeights
from ascend_zoo.kernels.host import TWINS
from ascend_zoo.kernels.host.limits import LATENT_SIZE, PACKED_SIZE, ROPE_SIZE
from ascend_zoo.kernels.host.mla import pack
from ascend_zoo.kernels.table import use_plain
from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.plugin.models import Models, plan_models
from ascend_zoo.runtime.caches import blocks_for
from ascend_zoo.runtime.device import Npu, npu
from ascend_zoo.runtime.runner import Runner
from ascend_zoo.runtime.types import Arrival, Options, Sampling, Schedule, Work

# vllm-ascend runs kernels of its own in their place, so nobody has proven the stock ones.
UNPROVEN = (
    "npu_sparse_flash_attention",
    "npu_kv_quant_sparse_flash_attention",
    "npu_quant_lightning_indexer",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_dequant_swiglu_quant",
    "npu_recurrent_gated_delta_rule",
    "npu_qkv_rms_norm_rope_cache",
    "npu_mrope",
    "npu_add_rms_norm",
    "npu_scatter_nd_update_",
)
COLLECTIVE, GRAPH, STEP = "collective", "graph replay", "step"
CHUNK = 136  # tokens of each prompt in the prefill: more than a block
CONTEXT = 2304  # cached tokens of the second prompt: more than an indexer keeps, or the causal mask covers
DECODES = 2


@dataclass
class Rehearsal:
    config: Any
    options: Options
    layout: Layout  # its one stage has the layers to run
    plain: list[str]
    store: str  # where the ranks meet


class Rank:
    """It tells its parent ("doing", what) before each risky thing, since a fault may end the process."""

    def __init__(self, rehearsal: Rehearsal, rank: int, parent: Connection) -> None:
        self.rehearsal, self.rank, self.parent = rehearsal, rank, parent
        self.device = Npu(rank)
        use_plain(rehearsal.plain)

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """The device reports a fault only when it is next waited for."""
        npu().synchronize()
        self.parent.send(("doing", what))
        yield
        npu().synchronize()
        self.parent.send(("doing", STEP))

    @torch.inference_mode()
    def run(self) -> None:
        rehearsal, layout = self.rehearsal, self.rehearsal.layout
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // layout.ranks, 1))
        dist.init_process_group("gloo", rehearsal.store, rank=self.rank, world_size=layout.ranks)
        if layout.ranks > 1:  # first, as the steps rest on it
            self.try_collectives()
        with self.trying(COLLECTIVE):
            mesh, on_host = (Mesh.of(layout, self.rank, backend) for backend in ("hccl", "gloo"))
        groups = {mesh.tp.name: on_host.tp.name, mesh.dispatch.name: on_host.dispatch.name}
        comparer = Comparer(
            self.device, groups, self.trying, lambda each: self.parent.send(("compared", each))
        )
        with comparer.comparing(()):
            models = self.load(mesh)
        for names in (UNPROVEN, TWINS):
            with comparer.comparing(names):
                self.steps(models, graphs=False)
        self.parent.send(("operators", None))
        self.parent.recv()
        if rehearsal.options.graph_sizes and not rehearsal.plain:
            eager = self.steps(models, graphs=False)
            with self.trying(GRAPH):
                self.parent.send((GRAPH, row_error(self.steps(models, graphs=True), eager)))
        if layout.ranks == 1:
            self.try_collectives()
        dist.barrier()

    def try_collectives(self) -> None:
        with self.trying(COLLECTIVE):
            self.parent.send((COLLECTIVE, self.collective_error()))

    def collective_error(self) -> float:
        """Each of the four kinds that a step uses, on values whose sums are exact."""
        size = self.rehearsal.layout.ranks
        group: Any = dist.new_group(backend="hccl")
        everyone = torch.arange(size * size * 256.0).view(size, size, 256)
        mine = everyone[self.rank].to(self.device.torch)
        summed, gathered, part, swapped = (
            mine.clone(),
            mine.new_empty(size * size, 256),
            mine[:1] * 0,
            mine * 0,
        )
        dist.all_reduce(summed, group=group)
        dist.all_gather_single(gathered, mine, group=group)
        dist.reduce_scatter_single(part, mine, group=group)
        dist.all_to_all_single(swapped, mine, group=group)
        total = everyone.sum(0)
        expected = torch.cat([total, everyone.flatten(0, 1), total[None, self.rank], everyone[:, self.rank]])
        return float(not torch.cat([summed, gathered, part, swapped]).cpu().equal(expected))

    def load(self, mesh: Mesh) -> Models:
        models = plan_models(self.rehearsal.config, self.rehearsal.options, mesh)
        decoder = models.target.model
        decoder.taps = tuple(min(tap, len(decoder.layers) - 1) for tap in decoder.taps)
        for _, loader in models.loaders:
            source = RandomWeights(packs_int4=loader.weights.format.packs_int4)
            weights = replace(loader.weights, source=source, device=self.device.torch, allocated=[])
            for layer in loader.layers:
                layer.load(weights)
        return models

    def steps(self, models: Models, *, graphs: bool) -> Tensor:
        """Prefill a new prompt and the end of a long one, then decode both. Returns the decodes' logits."""
        options = self.rehearsal.options
        rows = min(2, options.most_decodes)
        options = replace(options, max_requests=rows, graph_sizes=[rows] * graphs, prefix_caching=False)
        runner = Runner(models.target, models.proposer, options, self.device)
        prefill, blocks = prefill_of(runner, models.target.config.vocab_size)
        runner.start(blocks, warm_up=True)
        fill_caches(runner)
        runner.update(prefill)
        runner.launch({}).wait()
        logits = []
        for ahead in range(0, DECODES * options.width, options.width):
            work = [
                Work(w.id, w.start + w.count + ahead, options.width, options.drafts) for w in prefill.work
            ]
            runner.update(Schedule(work))
            runner.launch({}).wait()
            logits.append(runner.sampler.reported[:rows, 0].cpu())
        assert runner.counts["replays"] == DECODES * graphs
        return torch.cat(logits)


def prefill_of(runner: Runner, vocabulary: int) -> tuple[Schedule, int]:
    """The step, which brings all the blocks that the decodes will need too, and the cache's size."""
    options, caches = runner.options, runner.caches
    size, later = caches.block_size, (DECODES + 2) * options.width
    chunk = max(min(CHUNK, options.max_tokens // options.max_requests, options.max_length - later), 1)
    context = max(min(blocks_for(CONTEXT, size), (options.max_length - chunk - later) // size), 0) * size
    unused, generator = count(1), torch.Generator().manual_seed(0)
    sampling = Sampling(allowed_tokens=[1])  # so that rounding cannot send two runs different ways
    arrivals, work = list[Arrival](), list[Work]()
    for start in (context, 0)[: options.max_requests]:
        name, tokens = (
            f"request-{len(work)}",
            torch.randint(vocabulary, (start + chunk,), generator=generator),
        )
        pages = list(islice(unused, blocks_for(start + chunk + later, size)))
        states = [[0] * (start // size) + list(islice(unused, options.width)) for _ in range(caches.groups)]
        arrivals.append(Arrival(name, tokens.tolist(), len(tokens), sampling))
        work.append(Work(name, start, chunk, 0, [pages, *states]))
    return Schedule(work, arrivals), next(unused)


def fill_caches(runner: Runner) -> None:
    """Random values stand for the long prompt's beginning. Block 0 stays zero."""
    generator = torch.Generator().manual_seed(0)
    for cache in runner.caches.paged.values():
        pages = cache.pages[runner.table.pages :]
        values = torch.randn(pages.shape, generator=generator)
        if cache.size == PACKED_SIZE:
            values = pack(values[..., :LATENT_SIZE], values[..., -ROPE_SIZE:].bfloat16())
        elif cache.size == 1:  # the scales of int8 keys
            values = (values / 8).exp() / 24
        elif not pages.is_floating_point():
            values *= 24
        pages.copy_(values.to(pages.dtype))
