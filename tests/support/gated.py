"""The harness as an engine that a gate can judge, with no server."""

import shutil
import signal
from dataclasses import replace
from unittest.mock import patch

from safetensors.torch import load_file, save_file

from ascend_zoo.cli import main
from ascend_zoo.gates.engine.protocol import TOP, Answer, Counters, Traits
from ascend_zoo.gates.parity.stage import ParityStage
from ascend_zoo.gates.spec import find_gate, read_gate
from ascend_zoo.hub import read_config
from ascend_zoo.runtime.heads.drafting import NgramProposer
from ascend_zoo.runtime.tracing import Tracer
from ascend_zoo.runtime.types import Sampling
from tests.support.engine import Engine, load
from tests.support.families import NARROW
from tests.support.miniatures import miniature


def small(name, form="bf16", **overrides):
    return miniature(name, form, **overrides, **NARROW if name.startswith("deepseek_v3") else {})


def altered(source, folder, name, factor):
    """A copy of a miniature with one tensor scaled."""
    (file,) = shutil.copytree(source, folder).glob("*.safetensors")
    tensors = load_file(source / file.name)
    save_file(tensors | {name: tensors[name] * factor}, file)
    return folder


class Unpoisoned(Engine):
    """A server leaves old values in freed blocks, so a gate must not need NaN there to see a fault."""

    def poison(self, blocks):
        pass


class Gated:
    """Prompts are chunked, and batches of up to 6 cross the graph sizes 2 and 6."""

    def __init__(self, folder, speculation=None, fp8_weights="int8", int8_caches=(), mesh=None):
        model, draft = load(
            folder, mtp=speculation == "mtp", fp8_weights=fp8_weights, int8_caches=int8_caches, mesh=mesh
        )
        proposer = NgramProposer(1, 3) if speculation == "ngram" else draft
        options = {"max_requests": 6, "max_tokens": 192, "graph_sizes": [2, 6], "drafts": 2 * bool(proposer)}
        self.folder, self.mesh, self.model, self.jobs = folder, mesh, model, []
        self.engine = Unpoisoned(model, proposer, prefix_caching=True, **options)
        self.traits = Traits(
            512, self.engine.block_size, 6, True, "cpu", fp8_weights, speculation, {}, [*int8_caches]
        )

    def generate(self, requests):
        jobs = [
            self.engine.add(request.prompt, request.max_tokens, sampling(request)) for request in requests
        ]
        self.engine.drain()
        self.jobs += jobs
        return [Answer(job.output, rows(job)) for job in jobs]

    def counters(self):
        steps = [count for job in self.jobs for count in job.accepted]
        accepted = [
            sum(count > place for count in steps)
            for place in range(self.engine.options.num_speculative_tokens)
        ]
        return Counters(sum(job.hit for job in self.jobs), len(steps), accepted)

    def trace(self, request, first, stride):
        tracer = Tracer(self.engine.runner, first, stride)
        (answer,) = self.generate([request])
        return answer, tracer.stop()


class Replicas:
    """Engines behind one address. As in vLLM, a request that names no replica goes to the first idle one."""

    def __init__(self, *engines):
        self.engines, self.traits = engines, replace(engines[0].traits, replicas=len(engines))
        self.counters, self.trace = engines[0].counters, engines[0].trace

    def generate(self, requests):
        return self.engines[requests[0].dp_rank or 0].generate(requests)


def sampling(request):
    return Sampling(
        temperature=float(request.seed is not None),
        seed=request.seed,
        logprobs=TOP,
        prompt_logprobs=TOP if request.prompt_logprobs else None,
    )


def rows(job):
    scores = [*zip(*job.prompt_logprobs or (), strict=True), *job.scores]
    return [dict(zip(tokens.tolist(), values.tolist(), strict=True)) for tokens, values, _ in scores]


def family_gate(folder):
    return read_gate(find_gate(read_config(folder)["architectures"][0]))


def run_parity(folder, engine=None, reference=None, **settings):
    """The checks of the family's own gate, by name."""
    stage = ParityStage(family_gate(folder), folder, reference or folder, **settings)
    return {check.name: check for check in stage.run(engine or Gated(folder))}


def failures(checks):
    return {name: check for name, check in checks.items() if check.status == "failed"}


def run_command(*arguments):
    """The exit status of `ascend-zoo gate`, run in this process, which has imported torch already."""
    try:
        with patch.object(signal, "signal"):
            main(["gate", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code
    return 0
