"""Whatever the arrivals, chunks, preemptions, aborts and acceptances, a request gets what it gets alone."""

from functools import cache

import numpy as np
import pytest
import torch

from tests.support.engine import Engine, load, random_tokens, scored
from tests.support.families import NARROW
from tests.support.miniatures import miniature, reference, without_choices
from tests.support.proposers import FEW, Guesser

# The last is the bound on any token. The delta rule's operator takes no float16.
MODELS = {
    "dense": ("llama", {}, torch.float16, 0.02),
    "sparse": ("deepseek_v3_2", NARROW, torch.float16, 0.02),
    "hybrid": ("qwen3_next", {}, torch.bfloat16, 0.2),
}


@cache
def model_of(kind):
    """With every expert and position chosen nothing flips, so each token can be held to a sharp bound."""
    name, overrides, dtype, _ = MODELS[kind]
    return load(without_choices(miniature(name, **overrides)), dtype=dtype)[0]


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


@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.full) for s in (0, *range(2, 12)))])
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
        expected = alone.generate([job.tokens], 1)[0].prompt_logprobs.values[-len(job.output) :, 0]
        errors = np.abs(job.logprobs - expected)
        assert errors.max() < MODELS[kind][3], (job.id, errors)


@pytest.mark.parametrize(
    "name", ["deepseek_v3_2", "deepseek_v2", pytest.param("glm5", marks=pytest.mark.full), "qwen3_moe"]
)
def test_in_float16_with_nothing_to_flip_every_token_matches_transformers(name):
    folder = without_choices(miniature(name, **NARROW if name == "deepseek_v3_2" else {}))
    engine = Engine(load(folder, dtype=torch.float16)[0], prefix_caching=True)
    for job in chaos(engine, np.random.default_rng(0)):
        expected = reference(folder).logprobs(job.tokens)[len(job.prompt) - 1 : -1]
        errors = (expected[range(len(job.output)), job.output] - torch.tensor(job.logprobs)).abs()
        assert (errors < 0.02).all(), (job.id, errors)
