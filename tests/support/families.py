"""The checks that every family and every draft must pass on the harness."""

import json
from collections import defaultdict

import torch

from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.heads.drafting import EagleProposer
from ascend_zoo.runtime.types import Sampling
from tests.support.engine import Engine, Unrecorded, load, plan, random_tokens, scored
from tests.support.miniatures import miniature
from tests.support.parity import LIMIT, Sample
from tests.support.serving.server import assert_parity

V4_WITHOUT_CHOICES = {"num_experts_per_tok": 8, "index_topk": 64}  # so that rounding flips none
NARROW = {"hidden_size": 256, "q_lora_rank": 128}  # quicker than the sizes that MLA's fused prolog needs
DRAFTS = 3


def last(job, count):
    return Sample(job.tokens, job.sample.logprobs[-count:])


def check_mixed_batches(folder, limit=LIMIT, **settings):
    """Chunked prompts arrive while others decode. Late tokens are past YaRN's length and index_topk, 64."""
    prompts = [random_tokens(length, length) for length in (1, 50, 200, 125)]
    jobs = Engine(*load(folder, **settings)).generate(prompts, 12, scored(temperature=1.0, seed=0))
    decodes = [last(job, 12) for job in jobs]
    assert_parity(folder, limit, early=[jobs[1].sample], late=[last(jobs[2], 80)], decodes=decodes)


def check_form(name, form, **overrides):
    check_mixed_batches(miniature(name, form, **overrides))


def check_prefix_hits(folder):
    engine, prefix = Engine(*load(folder), prefix_caching=True), random_tokens(130, 0)
    engine.generate([prefix], 1)
    prompts = [prefix + random_tokens(length, length) for length in (1, 20)]
    jobs = engine.generate(prompts, 16, Sampling(logprobs=0, temperature=1.0, seed=0))
    assert [job.hit for job in jobs] == [128, 128]
    assert_parity(folder, hits=[job.sample for job in jobs])


def check_reload(first, second, device=None, **settings):
    """Graphs that have run on the checkpoint `first` give transformers' values for `second`."""
    device, prompts = device or Device(), [random_tokens(length, length) for length in (3, 20)]
    model, proposer = load(first, device, **settings)
    loaded = [model, proposer.draft] if proposer else [model]
    engine = Engine(model, proposer, device=device, drafts=2 if proposer else 0, graph_sizes=[2])
    sampling = scored(temperature=1.0, seed=0)
    engine.generate(prompts, 3, sampling)

    def tensors(layers):
        return {(n, name): x for n, layer in enumerate(layers) for name, x in layer.state_dict().items()}

    addresses = {name: x.data_ptr() for name, x in tensors(loaded).items()}
    loader = plan(second, **settings)
    loader.read_into(loaded, loader.open(second), device.torch)
    assert {name: x.data_ptr() for name, x in tensors(loaded).items()} == addresses

    fresh = plan(second, **settings)  # the draft's weights change no token, so they are compared directly
    fresh.load(second, device.torch)
    expected = tensors(fresh.layers)
    assert [name for name, x in tensors(loaded).items() if not x.cpu().equal(expected[name].cpu())] == []

    engine.graph_rows.clear()
    jobs = engine.generate(prompts, 16, sampling)
    assert all(engine.graph_rows[1:])
    assert_parity(second, decodes=[last(job, 15) for job in jobs])


def check_fixture(folder, **settings):
    """A checkpoint that ModelSlim wrote, against the log-probabilities stored beside it."""
    expected = json.loads((folder / "expected.json").read_text())
    sequences = expected["sequences"]
    jobs = Engine(*load(folder, **settings)).generate([sequence["token_ids"] for sequence in sequences], 1)
    given = torch.tensor([value for job in jobs for value in job.sample.logprobs[:-1]])
    wanted = torch.tensor([value for sequence in sequences for value in sequence["logprobs"]])
    score = (given - wanted).abs().median() / expected["noise_floor"]
    print(f"PARITY {folder.name} fixture: parity {score:.2f}")
    assert score <= LIMIT


class Coached(EagleProposer):
    """Notes what the draft predicts, but proposes the known answer, wrong at each place in turn."""

    def __init__(self, draft, answers):
        super().__init__(draft)
        self.answers, self.steps, self.notes = answers, defaultdict(int), []

    def __call__(self, step, count):
        logits, compute = [], self.draft.compute_logits
        self.draft.compute_logits = lambda *given: logits.append(compute(*given)) or logits[-1]
        guesses = super().__call__(step, count)
        del self.draft.compute_logits
        inputs, proposals = step.batches.inputs, guesses.clone()
        for row in inputs.samples.nonzero()[:, 0].tolist():
            tokens = step.token_ids[inputs.req_index[row], : step.last[row] + 2].tolist()
            answer, number = self.answers[tokens[0]], self.steps[tokens[0]]
            self.steps[tokens[0]] += 1
            if number <= count + 1:
                self.notes.append((tokens, guesses[row].tolist(), torch.stack(logits, 1)[row].float()))
                proposals[row] = torch.tensor(answer[len(tokens) :][:count])
                proposals[row, number:] ^= 1
        return proposals


def check_drafts(model, draft, expected, lengths=(122, 2), choices=False):
    """Each depth's logits after a chunked prefill, and after steps that accepted 0, 1, ... k drafts.

    `expected(tokens, drafts, dtype)` gives the reference's logits, -inf outside the draft's vocabulary.
    Every row is judged. `choices` says that the model picks experts or keys: then a near tie can spoil a row
    of a sound run, so each depth's median is judged.
    """
    prompts, options = [random_tokens(length, length) for length in lengths], {"max_tokens": 48}
    hot = Sampling(temperature=100.0, seed=0)  # the seed picks the answer, so rounding cannot change it
    answers = Engine(model, **options).generate(prompts, 16, hot)
    coached = Coached(draft, {job.prompt[0]: job.tokens for job in answers})
    jobs = Engine(model, coached, device=Unrecorded(), drafts=DRAFTS, **options).generate(prompts, 12, hot)
    assert all(job.accepted[: DRAFTS + 1] == list(range(DRAFTS + 1)) for job in jobs)

    errors, floors = [], []
    for tokens, guesses, logits in coached.notes:
        exact, rounded = (expected(tokens, guesses[:-1], dtype) for dtype in (torch.float32, torch.bfloat16))
        known = exact[0].isfinite().nonzero()[:, 0]
        assert known[logits.argmax(-1)].tolist() == guesses
        errors.append((logits - exact[:, known]).abs().median(-1).values)
        floors.append((rounded - exact)[:, known].abs().median(-1).values)
    floors = torch.stack(floors)
    scores = torch.stack(errors) / floors.maximum(
        floors.median(0).values
    )  # one row's floor may be low by luck
    print(f"PARITY drafts by depth: {scores.median(0).values.numpy().round(2)}, worst {scores.max():.2f}")
    assert len(scores) == len(prompts) * (DRAFTS + 2)
    assert ((scores.median(0).values if choices else scores) <= LIMIT).all(), scores
