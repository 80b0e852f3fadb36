"""The host's work in one step: `update` the requests, `launch`, and later read the result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ascend_zoo import kernels
from ascend_zoo.layers import CausalLM, Layer
from ascend_zoo.parallel import ALONE, Group
from ascend_zoo.runtime.adapters import Adapters
from ascend_zoo.runtime.cache.kv_cache import Caches
from ascend_zoo.runtime.cache.states import States
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.graphs import Graphs
from ascend_zoo.runtime.heads.constraints import Constraints
from ascend_zoo.runtime.heads.drafting import ModelProposer, Proposer
from ascend_zoo.runtime.heads.logprobs import Scorer
from ascend_zoo.runtime.heads.sampler import Pick, Sampler
from ascend_zoo.runtime.inputs.batches import Lengths
from ascend_zoo.runtime.inputs.requests import Requests
from ascend_zoo.runtime.inputs.staging import Inputs, Plan, Staging
from ascend_zoo.runtime.outputs import Pending
from ascend_zoo.runtime.step import Outputs, Step
from ascend_zoo.runtime.types import Options, Schedule, Work


class StepShape(NamedTuple):
    rows: int
    tokens: int
    ragged: bool  # some row is not as wide as a decode. Any row that is fits a graph, a prompt's too


def agree(work: Sequence[Work], width: int, replicas: Group) -> StepShape:
    """The largest of the replicas' shapes. The exchange is on the host, so the device is not waited for."""
    counts = [item.count for item in work] or [width]  # an idle replica runs one row of padding
    shape = StepShape(len(counts), sum(counts), any(count != width for count in counts))
    if replicas.size == 1:
        return shape
    largest = torch.tensor(shape)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=replicas.handle)
    return StepShape(*largest.tolist())


def networks(model: CausalLM, proposer: Proposer | None) -> list[Layer]:
    return [model, proposer.draft] if isinstance(proposer, ModelProposer) else [model]


class Runner:
    @torch.inference_mode()
    def __init__(
        self,
        model: CausalLM,
        proposer: Proposer | None,
        options: Options,
        device: Device,
        replicas: Group = ALONE,
        peers: Group = ALONE,
    ) -> None:
        """Both groups are on the host: the data-parallel ranks that step together, and this replica's."""
        self.options, self.device, self.replicas = options, device, replicas
        self.counts: Counter[str] = Counter()
        layers, vocabulary = networks(model, proposer), model.config.vocab_size
        self.caches = Caches(layers, options)
        self.reads_host_lengths = any(
            layer.reads_host_lengths for network in layers for layer in network.find(Layer).values()
        )
        self.table = Requests(options, vocabulary, device, self.caches.block_size)
        self.states = States(self.caches, self.table) if self.caches.states else None
        self.sampler = Sampler(options, vocabulary, device.torch)
        self.constraints = Constraints(self.sampler, self.table)
        self.scorer = Scorer(options, device, model.compute_logits)
        self.adapters = Adapters(model, self.table, peers) if model.lora else None
        self.staging = Staging(self.table)
        mask = kernels.causal_mask(device.torch)
        self.step = Step(
            model, proposer, self.sampler, self.table, self.caches, mask, self.states, self.adapters
        )
        if model.model.stage[0]:
            self.step.received = model.make_empty_intermediate_tensors(
                options.max_tokens, model.dtype, device.torch
            )
        self.graphs = Graphs(self.step, self.staging)
        self.spare_slots = options.max_requests * options.width  # enough for any graph's padding
        self.work: Sequence[Work] = ()

    @torch.inference_mode()
    def start(self, blocks: int, *, warm_up: bool = False) -> None:
        """Allocate `blocks` cache blocks for the scheduler to hand out, and capture the graphs."""
        self.caches.allocate(blocks, self.spare_slots, self.device.torch)
        self.graphs.capture(warm_up=warm_up)
        self.counts["captures"] = sum(len(captured.graphs) for captured in self.graphs.captured.values())

    @torch.inference_mode()
    def update(self, schedule: Schedule) -> None:
        for request_id in (*schedule.departures, *schedule.preempted):
            self.table.remove(request_id)
        for arrival in schedule.arrivals:
            self.table.add(arrival)
        self.table.extend(schedule.work)
        if self.states:
            self.states.update(schedule)
        if self.adapters:
            self.adapters.update(schedule)
        self.work = schedule.work

    @torch.inference_mode()
    def launch(self, grammars: Mapping[str, np.ndarray], *, dummy: bool = False) -> Pending:
        """Queue the step that `update` last described, and the copy of its result.

        A dummy step is padding alone, and makes the same collective calls as any other.
        """
        work, width = () if dummy else self.work, self.options.width
        shape = agree(work, width, self.replicas)
        graph = None if shape.ragged else self.graphs.find(shape.rows)
        graph_rows = len(graph.lengths.counts) if graph else 0
        self.counts["replays" if graph else "eager steps"] += 1
        plan = Plan.of(work, self.table, [width] * (max(graph_rows, 1) - len(work)))
        self.staging.send(plan)
        inputs = graph.inputs if graph else self.staging.views(plan)
        pick = self.prepare(plan, inputs, grammars)

        lengths = graph.lengths if graph else Lengths(plan.count, width, shape.tokens, shape.rows)
        if self.reads_host_lengths:
            lengths.ends = plan.true_start() + plan.count
        outputs = graph.replay(pick) if graph else self.step(inputs, lengths, pick)
        if self.states:
            self.states.keep_edges(plan, lengths.ends)
        return self.fetch(plan, outputs, graph_rows)

    def prepare(self, plan: Plan, inputs: Inputs, grammars: Mapping[str, np.ndarray]) -> Pick:
        """Fill the sampler's buffers, and find the cheapest way to pick that serves every request."""
        self.constraints.apply(plan, inputs, grammars)
        seats = plan.seat[: len(plan.ids)]
        temperature, top_p = self.table.knobs[seats, :2].T
        if (top_p < 1).any() or (self.table.top_k[seats] < self.table.vocabulary).any():
            return "truncated"
        return "random" if self.constraints.dirty_rows or temperature.any() else "greedy"

    def fetch(self, plan: Plan, outputs: Outputs, graph_rows: int) -> Pending:
        record = self.device.download(outputs.record)
        scores = self.scorer.score_sampled(plan, self.sampler.reported, outputs.sampled)
        prompt_scores = self.scorer.score_prompts(plan, outputs.hidden)
        mark = self.device.mark()
        pending = Pending(
            plan.ids, plan.samples, self.options.width, record, mark, graph_rows, scores, prompt_scores
        )
        return plan.follow(pending)

    def drafts(self, request_id: str) -> list[int]:
        """What the request's last step proposed. This waits for that step."""
        latest = self.table.by_id[request_id].latest
        return latest[0].drafts(latest[1]) if latest else []
