from functools import cache

import numpy as np
import pytest
import torch

from ascend_zoo.runtime.heads.drafting import NgramProposer
from tests.support.drafts import mtp_logits
from tests.support.engine import Engine, Unrecorded, load, plan, random_tokens, scored
from tests.support.miniatures import miniature, reference
from tests.support.parity import LIMIT, measure
from tests.support.paths import FIXTURES

HITTING = scored(prompt_logprobs=None)


def smooth():
    """Every expert is chosen, so rounding flips none, and each single token can be held to a bound."""
    return miniature("qwen3_next", num_experts=3, num_experts_per_tok=3)


@cache
def loaded(mtp=False):
    return load(smooth(), mtp=mtp)


def assert_every_token(jobs):
    for job in jobs:
        assert len(job.output) == job.wanted
        exact = reference(smooth()).logprobs(job.tokens[:-1])[-job.wanted :]
        errors = np.abs(exact[range(job.wanted), job.output].numpy() - job.logprobs)
        assert errors.max() < 0.15, (job.id, errors)


class Oracle:
    """Knows each request's true continuation, and gets 0, 1, ... k drafts right in turn."""

    def __init__(self, truths):
        self.truths, self.turn = truths, 0

    def __call__(self, step, count):
        drafts = torch.zeros(len(step.last), count, dtype=torch.long)
        for row, (seat, last) in enumerate(
            zip(step.batches.inputs.req_index, step.last.tolist(), strict=True)
        ):
            known = step.token_ids[seat, : last + 2].tolist()
            for truth in (truth for truth in self.truths if truth[: len(known)] == known):
                right = truth[len(known) :][: (self.turn + row) % (count + 1)]
                drafts[row, : len(right)] = torch.tensor(right)
        self.turn += 1
        return drafts


@cache
def truths():
    """Their decodes pass the edge at 128 from different distances."""
    sampling = scored(prompt_logprobs=None, temperature=1e4, seed=1)
    prompts = [random_tokens(length, length) for length in (113, 122, 127)]
    return Engine(loaded()[0]).generate(prompts, 40, sampling)


def with_oracle(drafts, **options):
    oracle = Oracle([job.tokens for job in truths()])
    engine = Engine(loaded()[0], oracle, device=Unrecorded(), drafts=drafts, **options)
    return engine, [engine.add(job.prompt, job.wanted, job.sampling) for job in truths()]


@pytest.mark.parametrize(
    ("folder", "state"),
    [
        pytest.param(lambda: miniature("qwen3_next"), torch.bfloat16, id="bf16"),
        pytest.param(lambda: miniature("qwen3_next"), torch.float32, id="float32-state"),
        pytest.param(lambda: miniature("qwen3_next", "w8a8"), torch.bfloat16, id="w8a8"),
        pytest.param(
            lambda: FIXTURES / "qwen3_next-w8a8", torch.float32, id="modelslim", marks=pytest.mark.shared
        ),
    ],
)
def test_parity_in_mixed_batches_in_chunks_and_on_a_hit(folder, state):
    engine = Engine(*load(folder()), prefix_caching=True, state_dtype=state)
    jobs = engine.generate([random_tokens(length, length) for length in (20, 1, 270)], 12)
    (hit,) = engine.generate([jobs[2].prompt[:259]], 16, HITTING)
    assert hit.hit == 256
    for group in (jobs[:2], jobs[2:], [hit]):
        parity = measure(reference(folder()), [job.sample for job in group])
        print("PARITY", folder().name, state, parity)
        assert parity.score <= LIMIT


@pytest.mark.parametrize("form", ["bf16", "w8a8"])
def test_draft_logits_match_transformers_at_each_depth(form, monkeypatch):
    folder = miniature("qwen3_next", form, num_experts=3, num_experts_per_tok=3)
    model, proposer = load(folder, mtp=True)
    seen, head = [], proposer.draft.head
    monkeypatch.setattr(proposer.draft, "head", lambda *a, **k: seen.append(head(*a, **k)) or seen[-1])
    engine = Engine(model, proposer, device=Unrecorded(), drafts=3)
    (job,) = engine.generate([random_tokens(126, 0)], 4)
    assert not any(job.accepted)
    for step in (1, 4):  # the prompt's second chunk, and a decode past the block's edge
        ours = torch.cat(seen[3 * step :][:3]).float()
        tokens, drafts = job.tokens[: 126 + step], ours.argmax(-1).tolist()[:2]
        exact, rounded = (
            mtp_logits(folder, tokens, drafts, kind) for kind in (torch.float32, torch.bfloat16)
        )
        assert ((ours - exact).abs().mean(1) <= LIMIT * (rounded - exact).abs().mean(1)).all()


@pytest.mark.parametrize(("drafts", "caching"), [(1, True), (3, False), (3, True), (7, True)])
def test_every_acceptance_count_rolls_back(drafts, caching):
    engine, jobs = with_oracle(drafts, prefix_caching=caching)
    engine.drain()
    assert {count for job in jobs for count in job.accepted} == set(range(drafts + 1))
    assert [job.output for job in jobs] == [job.output for job in truths()]
    assert_every_token(jobs)
    if caching:  # the state at the edge was taken from the middle of a step
        turns = engine.generate([job.tokens[:129] for job in jobs], 3, HITTING)
        assert [job.hit for job in turns] == [128] * 3
        assert_every_token(turns)


def test_a_step_with_fewer_drafts_or_none_after_one_with_all():
    engine, jobs = with_oracle(3, prefix_caching=True, max_tokens=400)
    engine.step()
    for budget in [12, 12, 1, 12, 6, 12, 9] * 3:
        engine.step(budget)
    engine.drain()
    assert_every_token(jobs)


def test_a_preempted_request_resumes_from_nothing_or_from_the_edge():
    engine, jobs = with_oracle(3, prefix_caching=True, max_tokens=400)
    for length in (116, 135):
        while len(jobs[0].tokens) < length:
            engine.step()
        engine.preempt(jobs[0])
    engine.drain()
    assert jobs[0].hit == 128
    assert_every_token(jobs)


def test_ngram_drafts():
    engine = Engine(loaded()[0], NgramProposer(1, 3), drafts=2)
    jobs = engine.generate([[20, 21, 21] * 4], 30, scored(allowed_tokens=[20, 21], temperature=9))
    assert set(jobs[0].accepted) == {0, 1, 2}
    assert_every_token(jobs)


def test_a_prompt_that_arrives_while_others_draft():
    engine = Engine(*loaded(mtp=True), drafts=3)
    jobs = [engine.add(random_tokens(length, length)) for length in (30, 4, 17)]
    for _ in range(3):
        engine.step()
    jobs.append(engine.add(random_tokens(50, 50)))
    engine.drain()
    assert_every_token(jobs)


def test_chunked_prefill_with_drafts():
    engine = Engine(*loaded(mtp=True), drafts=1, max_tokens=32)
    assert_every_token(engine.generate([random_tokens(70, 0), random_tokens(45, 1)]))


def test_a_prompt_of_one_token_starts_from_zero_in_a_graph():
    engine = Engine(*loaded())
    engine.generate([random_tokens(20, 0)])
    engine.graph_rows.clear()
    assert_every_token(engine.generate([[7]]))
    assert all(engine.graph_rows)


def test_blocks_that_pass_between_states_and_keys_carry_nothing_over():
    engine = Engine(*loaded(mtp=True), drafts=3)
    engine.free = engine.free[:7]  # and the harness leaves NaN in each block that comes back
    for seed in range(4):
        job = engine.add(random_tokens(5 + seed, seed), 4)
        engine.step()
        # Late drafts read unwritten slots under a mask, and a NaN there would only lower the acceptance.
        assert all(cache.pages[job.blocks].isfinite().all() for cache in engine.runner.caches.paged.values())
        engine.drain()
        assert_every_token([job])


def test_padding_rows_touch_no_block():
    engine = Engine(*loaded(mtp=True), drafts=2, graph_sizes=[4])
    assert_every_token(engine.generate([random_tokens(9, 0)]))
    assert 4 in engine.graph_rows
    for pool in engine.runner.caches.regions["state"]:
        assert not pool[0].any() and pool[engine.free].eq(-1).all()


def test_float16_is_refused():
    with pytest.raises(ValueError, match="--dtype bfloat16"):
        plan(smooth(), dtype=torch.float16)
