"""The host's work in one step: `update` the requests, `launch`, and later read the result."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ascend_zoo import kernels
from ascend_zoo.layers import CausalLM, Layer
from ascend_zoo.runtime.batches import Lengths
from ascend_zoo.runtime.caches import Caches
from ascend_zoo.runtime.constraints import Constraints
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.drafting import ModelProposer, Proposer
from ascend_zoo.runtime.graphs import Graphs
from ascend_zoo.runtime.inputs import Plan, Staging
from ascend_zoo.runtime.logprobs import Scorer
from ascend_zoo.runtime.requests import Requests
from ascend_zoo.runtime.results import Pending
from ascend_zoo.runtime.sampler import Sampler
from ascend_zoo.runtime.states import States
from ascend_zoo.runtime.step import Outputs, Step
from ascend_zoo.runtime.types import Options, Schedule, Work


def networks(model: CausalLM, proposer: Proposer | None) -> list[Layer]:
    return [model, proposer.draft] if isinstance(proposer, ModelProposer) else [model]


class Runner:
    @torch.inference_mode()
    def __init__(self, model: CausalLM, proposer: Proposer | None, options: Options, device: Device) -> None:
        self.options, self.device = options, device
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
        self.staging = Staging(self.table)
        mask = kernels.causal_mask(device.torch)
        self.step = Step(model, proposer, self.sampler, self.table, self.caches, mask, self.states)
        self.graphs = Graphs(self.step, self.staging)
        self.spare_slots = options.max_requests * options.width  # enough for any graph's padding
        self.work: Sequence[Work] = ()
        self.in_flight: Pending | None = None

    @torch.inference_mode()
    def start(self, blocks: int, *, warm_up: bool = False) -> None:
        """Allocate `blocks` cache blocks for the scheduler to hand out, and capture the graphs."""
        self.caches.allocate(blocks, self.spare_slots, self.device.torch)
        self.graphs.capture(warm_up=warm_up)

    @torch.inference_mode()
    def update(self, schedule: Schedule) -> None:
        for request_id in schedule.departures:
            self.table.remove(request_id)
        for arrival in schedule.arrivals:
            self.table.add(arrival)
        for work in schedule.work:
            self.table.extend(work)
        if self.states:
            self.states.update(schedule)
        self.work = schedule.work

    @torch.inference_mode()
    def launch(self, grammars: Mapping[str, np.ndarray]) -> Pending:
        """Queue the step that `update` last described, and the copy of its result."""
        graph = self.graphs.find(self.work)
        graph_rows = len(graph.lengths.counts) if graph else 0
        plan = Plan.of(self.work, self.table, [self.options.width] * (graph_rows - len(self.work)))
        self.staging.send(plan)
        inputs = graph.inputs if graph else self.staging.views(plan)
        self.constraints.apply(plan, inputs, grammars)
        greedy = not self.constraints.dirty_rows and not any(r.sampling.temperature for r in plan.requests)

        lengths = graph.lengths if graph else Lengths(plan.count, self.options.width)
        if self.reads_host_lengths:
            lengths.ends = self.true_starts(plan) + plan.count
        outputs = graph.replay(greedy) if graph else self.step(inputs, lengths, greedy)
        if self.states:
            self.states.keep_edges(plan, lengths.ends)
        return self.fetch(plan, outputs, graph_rows)

    def true_starts(self, plan: Plan) -> np.ndarray:
        """Dense attention's one wait, after all other preparation.

        It tells how many drafts were accepted, and keeps a graph's tasks from changing while they run.
        """
        if self.in_flight:
            self.in_flight.wait()
        starts = plan.start.copy()
        for row, request in enumerate(plan.requests):
            if request.speculated and request.latest:
                pending, its_row = request.latest
                starts[row] = pending.computed(its_row)
        return starts

    def fetch(self, plan: Plan, outputs: Outputs, graph_rows: int) -> Pending:
        self.in_flight = Pending(
            plan.ids,
            plan.samples,
            self.options.width,
            graph_rows,
            self.device.download(outputs.record),
            self.scorer.score_sampled(plan, self.sampler.reported, outputs.sampled),
            self.scorer.score_prompts(plan, outputs.hidden),
            self.device.mark(),
        )
        for row, request in enumerate(plan.requests):
            request.latest = self.in_flight, row
            request.speculated |= bool(plan.drafts[row])
        return self.in_flight

    def drafts(self, request_id: str) -> list[int]:
        """What the request's last step proposed. This waits for that step."""
        latest = self.table.by_id[request_id].latest
        return latest[0].drafts(latest[1]) if latest else []
