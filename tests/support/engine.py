"""A small scheduler that drives the runtime as vLLM does, without vLLM: chunked, and one step ahead."""

from dataclasses import dataclass, field, replace

import torch
from transformers import AutoConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint import detect_format
from ascend_zoo.gates.parity import Sample
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.caches import blocks_for
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.drafting import ModelProposer
from ascend_zoo.runtime.loading import Loader
from ascend_zoo.runtime.runner import Runner
from ascend_zoo.runtime.types import Arrival, Options, Sampling, Schedule, Work

POSITIONS = 1024
SCORED = Sampling(logprobs=0, prompt_logprobs=0)


def plan(folder, *, mtp=False, fp8_weights="int8", mesh=None, dtype=torch.bfloat16, **overrides):
    """The loader of a checkpoint's model and, if asked, its MTP draft."""
    config = AutoConfig.from_pretrained(folder, **overrides)
    model = registry.load_class(registry.MODELS[config.architectures[0]])(config)
    format = detect_format(folder, getattr(config, "quantization_config", None), fp8_weights)
    return Loader([model, model.mtp()] if mtp else [model], format, dtype, POSITIONS, mesh or Mesh())


def load(folder, device=None, **settings):
    """The model, and its proposer or None."""
    loader = plan(folder, **settings)
    loader.load(folder, (device or Device()).torch)
    model, *drafts = loader.layers
    return model, ModelProposer(drafts[0]) if drafts else None


def random_tokens(length, seed, vocabulary=500):
    return torch.randint(3, vocabulary, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@dataclass(eq=False)
class Job:
    id: str
    prompt: list
    wanted: int
    sampling: Sampling
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)  # of each output token
    scores: list = field(default_factory=list)  # (tokens, values, rank) of each
    prompt_scores: object = None
    accepted: list = field(default_factory=list)  # drafts accepted, for each step that tested some
    blocks: list = field(default_factory=list)
    computed: int = 0  # assumes that drafts in flight are accepted
    prefill: int = 0
    hit: int = 0
    admissions: int = 0

    @property
    def tokens(self):
        return self.prompt + self.output

    @property
    def sample(self):
        prompt = [] if self.prompt_scores is None else self.prompt_scores.values[:, 0].tolist()
        return Sample(self.tokens, prompt + self.logprobs)


class Engine:
    def __init__(self, model, proposer=None, *, device=None, blocks=40, prefix_caching=False, **options):
        self.options = Options(**{"max_requests": 4, "max_tokens": 96, "max_length": 512} | options)
        self.runner = Runner(model, proposer, self.options, device or Device())
        self.runner.start(blocks)
        self.free, self.cached = list(range(1, blocks)), {} if prefix_caching else None
        self.waiting, self.running, self.departures, self.jobs = [], [], [], 0
        self.in_flight, self.graph_rows = None, []
        self.lookahead = self.options.drafts if isinstance(proposer, ModelProposer) else 0
        self.grammar = lambda job: None  # a packed mask for the job's next step
        self.poison(self.free)

    @torch.inference_mode()
    def poison(self, blocks):
        """A read of an unwritten slot must show. Late drafts read some under a mask, so those stay finite."""
        for cache in self.runner.caches.paged.values():
            for block in blocks:
                cache.pages[block].fill_(1e4 if self.lookahead else torch.nan)

    def add(self, prompt, wanted=8, sampling=SCORED):
        self.jobs += 1
        self.waiting.append(Job(f"job-{self.jobs}", list(prompt), wanted, sampling))
        return self.waiting[-1]

    def generate(self, prompts, wanted=8, sampling=SCORED):
        jobs = [self.add(prompt, wanted, sampling) for prompt in prompts]
        self.drain()
        return jobs

    def drain(self):
        while self.waiting or self.running or self.in_flight:
            self.step()

    def release(self, job):
        """Finish or abort."""
        if job in self.waiting:
            self.waiting.remove(job)
            return
        self.running.remove(job)
        self.departures.append(job.id)
        own = [block for block in job.blocks if block not in (self.cached or {}).values()]
        self.poison(own)
        self.free += own
        job.blocks = []
        job.admissions += 1  # voids its step in flight

    def preempt(self, job):
        self.release(job)
        self.waiting.insert(0, job)

    def key(self, job, blocks):
        return tuple(job.tokens[: blocks * BLOCK_SIZE + bool(self.lookahead)])

    def admit(self, job):
        self.running.append(job)
        if self.cached is not None and job.sampling.prompt_logprobs is None:
            while (len(job.blocks) + 1) * BLOCK_SIZE < len(job.tokens):
                if (key := self.key(job, len(job.blocks) + 1)) not in self.cached:
                    break
                job.blocks.append(self.cached[key])
        job.computed = job.hit = len(job.blocks) * BLOCK_SIZE
        job.prefill = len(job.tokens)
        return Arrival(job.id, job.tokens, len(job.prompt), job.sampling)

    def work(self, job, budget, held):
        count = job.prefill - job.computed if job.computed < job.prefill else self.options.width
        count = min(count, budget, self.options.max_length - 1 - job.computed)
        if count <= 0:
            return None
        end = min(job.computed + count + self.lookahead, self.options.max_length)
        job.blocks += [self.free.pop() for _ in range(blocks_for(end) - len(job.blocks))]
        work = Work(
            job.id, job.computed, count, (count - 1) * (job.computed >= job.prefill), [job.blocks[held:]]
        )
        job.computed += count
        return work

    def step(self, budget=None):
        budget, schedule = budget or self.options.max_tokens, Schedule([], [], self.departures)
        self.departures, scheduled, queue = [], {}, list(self.running)
        while budget and (queue or (self.waiting and len(self.running) < self.options.max_requests)):
            job = queue.pop(0) if queue else self.waiting.pop(0)
            held = len(job.blocks)
            if job not in self.running:
                schedule.arrivals.append(self.admit(job))
            if work := self.work(job, budget, held):
                schedule.work.append(work)
                scheduled[job.id] = job, job.admissions, work
                budget -= work.count
        self.runner.update(schedule)
        earlier, self.in_flight = self.in_flight, None
        if scheduled:
            masks = {
                name: mask for name, (job, *_) in scheduled.items() if (mask := self.grammar(job)) is not None
            }
            self.in_flight = self.runner.launch(masks), scheduled
            self.graph_rows.append(self.in_flight[0].graph_rows)
        if earlier:
            self.absorb(*earlier)

    def absorb(self, pending, scheduled):
        result = pending.result()
        for row, (name, tokens) in enumerate(zip(result.ids, result.tokens, strict=True)):
            job, admissions, work = scheduled[name]
            if job.admissions != admissions or not tokens:
                continue
            job.prompt_scores = result.prompt_scores.get(name, job.prompt_scores)
            if work.drafts:
                job.accepted.append(len(tokens) - 1)
                job.computed -= work.drafts + 1 - len(tokens)
            for place, token in enumerate(tokens[: job.wanted - len(job.output)], row * self.options.width):
                job.output.append(token)
                if job.sampling.logprobs is not None:
                    job.scores.append([part[place] for part in result.scores])
                    job.logprobs.append(float(result.scores.values[place, 0]))
            if self.cached is not None:
                for count in range(1, (len(job.tokens) - 1) // BLOCK_SIZE + 1):
                    self.cached.setdefault(self.key(job, count), job.blocks[count - 1])
            if len(job.output) == job.wanted or len(job.tokens) >= self.options.max_length:
                self.release(job)


def scored(**settings):
    return replace(SCORED, **settings)
