"""What a rank on the virtual NPU does to count its decode steps."""

from collections import Counter

import torch.distributed as dist

from ascend_zoo.runtime.types import Sampling
from benchmarks.launches import traced
from tests.support.engine import Engine, load, random_tokens

GREEDY = Sampling()


def meet():
    """All ranks write to one trace."""
    if dist.is_initialized():
        dist.barrier()


def decode_steps(engine, requests, prompt=5, steps=3, sampling=GREEDY, adapter=None):
    """The kinds of event in each step, once every prompt is in. Updates of a graph's tasks are left out."""
    jobs = [engine.add(random_tokens(prompt, seed), 99, sampling, adapter) for seed in range(requests)]
    while not all(job.output for job in jobs):
        engine.step()
    counts = []
    for _ in range(steps):
        meet()
        with traced() as events:
            meet()
            engine.step()
            meet()
        counts.append(Counter(event.split()[0] for event in events if " update:" not in event))
    return counts


def check_one_replay(mesh, device, folder, mtp=False, **settings):
    model, proposer = load(folder, device, mesh=mesh, mtp=mtp, **settings)
    engine = Engine(model, proposer, device=device, drafts=3 * mtp, graph_sizes=[2])
    steps, ranks = decode_steps(engine, 2), mesh.layout.ranks
    assert steps == [Counter(replay=ranks, wait=ranks, copy=2 * ranks)] * len(steps), steps
