"""Whatever the arrivals, chunks, preemptions, aborts and acceptances, a request gets what it gets alone."""

from functools import cache

import numpy as np
import pytest

from tests.support.engine import Engine, load, random_tokens, scored
from tests.support.miniatures import miniature
from tests.support.proposers import FEW, Guesser

MODELS = {
    "dense": ("llama", {}),
    "sparse": ("deepseek_v3_2", {"hidden_size": 256, "q_lora_rank": 128}),
    "hybrid": ("qwen3_next", {}),
}


@cache
def model_of(kind):
    name, overrides = MODELS[kind]
    return load(miniature(name, **overrides))[0]


def chaos(engine, random):
    shared, jobs = random_tokens(140, 0), []
    for number in range(9):
        length = int(random.choice([1, 2, 5, 120, 127, 128, 135, 250]))
        prompt = (shared * int(random.integers(2)) + random_tokens(length, number))[:length]
        sampling = scored(temperature=9, allowed_tokens=FEW if number % 3 else None, prompt_logprobs=None)
        jobs.append(engine.add(prompt, int(random.integers(12, 24)), sampling))
        for _ in range(random.integers(8)):
            engine.step(int(random.choice([3, 17, 96, 96, 96])))
            if engine.running and random.random() < 0.15:
                engine.preempt(random.choice(engine.running))
            elif engine.running and random.random() < 0.05:
                engine.release(random.choice(engine.running))
    engine.drain()
    return jobs


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(s, marks=pytest.mark.full) for s in range(3, 12))])
@pytest.mark.parametrize("kind", MODELS)
def test_every_request_matches_its_run_alone(kind, seed):
    drafts = [0, 3, 1, 7][seed % 4]
    engine = Engine(model_of(kind), Guesser(seed) if drafts else None, drafts=drafts, prefix_caching=True)
    jobs = [job for job in chaos(engine, np.random.default_rng(seed)) if len(job.output) > 4]
    assert len(jobs) > 4 and set(engine.graph_rows) > {0}
    if drafts < 4:
        assert {count for job in jobs for count in job.accepted} == set(range(drafts + 1) if drafts else ())
    alone = Engine(model_of(kind), max_tokens=512, graph_sizes=())
    for job in jobs:
        expected = alone.generate([job.tokens], 1)[0].prompt_scores.values[-len(job.output) :, 0]
        errors = np.abs(job.logprobs - expected)
        # Rounding may flip an expert or a chosen position, which moves a few tokens far.
        assert np.quantile(errors, 1 if kind == "dense" else 0.7) < 0.08, (job.id, errors)
