"""Compares an engine's logprobs with the reference's, separately for several groups of tokens.

A token's `error` is the mean of |engine - float32 reference| over the engine's top logprobs. Its `floor` is
the same measure for the bf16 reference. A group's `score` is median(error) / median(floor).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_zoo.gates.engine.protocol import TOP
from ascend_zoo.gates.parity.workload import MIN_TOKENS, PAGE, Observation, thresholds
from ascend_zoo.gates.reference.expected import ReferenceOutput
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Scheme

STRETCH = 32  # consecutive tokens that are scored together
SIGMAS = 3  # the limit of the sign test in `lost_key_checks`, in standard deviations
TIGHTER = 0.75  # scales the limit for the median of all tokens, which varies least
ALLOWANCE = 2  # scales the limit for the worst of many small groups, which varies most
LONG_PHASES = ("prefill", "decode", "prefix hits")  # the other phases have only short prompts
Judged = tuple[Check, Tensor]  # a check, and the rows that it covers


class Comparison:
    """Each tensor has a row for each observation.

    `given` and `true` are the engine's and the reference's logprobs of the engine's TOP tokens.
    """

    def __init__(self, observations: Sequence[Observation], truths: Sequence[ReferenceOutput]) -> None:
        self.observations = observations
        self.positions = torch.tensor([each.position for each in observations])
        self.requests = torch.tensor([each.request for each in observations])
        starts = torch.tensor([0, *(len(truth.floor) for truth in truths)]).cumsum(0)
        rows = starts[[each.case for each in observations]] + self.positions
        likeliest = torch.cat([truth.likeliest for truth in truths])[rows]
        logprobs = torch.cat([truth.logprobs for truth in truths])[rows]
        self.floor = torch.cat([truth.floor for truth in truths])[rows]

        # An engine that reports too few tokens gets NaN for the rest, which fails as any NaN does.
        ranked = [sorted(each.row.items(), key=lambda item: -item[1]) for each in observations]
        pairs = torch.tensor([(row + [(-1, torch.nan)] * TOP)[:TOP] for row in ranked], dtype=torch.float64)
        tokens, self.given = pairs[..., 0].int(), pairs[..., 1].float()
        self.known, place = (tokens[:, :, None] == likeliest[:, None, :]).max(-1)
        # A token that the reference did not keep is at most as likely as the last that it did.
        self.true = torch.where(self.known, logprobs.gather(1, place), logprobs[:, -1:])
        self.error = (self.given - self.true).abs().mean(1).nan_to_num(torch.inf, torch.inf)
        self.truths, self.rows, self.place = truths, rows, place
        self.best, self.has_best = logprobs[:, 0], (tokens == likeliest[:, :1]).any(1)
        self.top1_agrees = ((tokens == likeliest[:, :1]) & (self.given == self.given[:, :1])).any(1)

    def other_run(self, name: str) -> Tensor:
        """The logprobs of the engine's top tokens in the reference run `name`, or NaN where it has none."""
        parts = []
        for truth in self.truths:
            parts.append(torch.full_like(truth.logprobs, torch.nan))
            if (logprobs := getattr(truth, name)) is not None:
                parts[-1][: len(logprobs)] = logprobs
        return torch.where(self.known, torch.cat(parts)[self.rows].gather(1, self.place), torch.nan)

    def phase(self, name: str) -> Tensor:
        return torch.tensor([each.phase == name for each in self.observations])

    def score(self, rows: Tensor) -> float:
        return float(self.error[rows].median() / self.floor[rows].median())

    def token_groups(self, config: dict[str, Any], phases: Sequence[str]) -> dict[str, Tensor]:
        """The rows of each group. Likely sites of faults are scored apart, as a median hides a minority."""
        groups = {name: self.phase(name) for name in phases}
        groups["first decodes"] = self.phase("decode") & (self.positions < 8)
        groups["block edges"] = ((self.positions + 2) % PAGE < 4) & (self.positions > 2)
        for what, first in thresholds(config, int(self.positions.max())).items():
            late = self.positions >= first
            groups |= {f"{name} past {what}": groups[name] & late for name in phases if name in LONG_PHASES}
        return {name: mask.nonzero()[:, 0] for name, mask in groups.items()}

    def stretches(self) -> Iterator[Tensor]:
        """Runs of neighbouring tokens in one request and phase."""
        runs: dict[tuple[int, str], list[int]] = {}
        for row, each in enumerate(self.observations):
            runs.setdefault((each.request, each.phase), []).append(row)
        for rows in runs.values():
            if len(rows) >= MIN_TOKENS:
                yield from torch.tensor(rows).tensor_split(-(-len(rows) // STRETCH))

    def by_expert(self) -> dict[str, Tensor]:
        """The rows of the tokens that the reference sent to each routed expert, if there are enough."""
        routes = [truth.experts for truth in self.truths if truth.experts is not None]
        groups = {}
        for layer, topk_ids in enumerate(torch.cat(routes)[self.rows].unbind(1) if routes else ()):
            for expert in topk_ids.unique().tolist():
                rows = (topk_ids == expert).any(1).nonzero()[:, 0]
                if len(self.rows[rows].unique()) >= 2 * STRETCH:
                    groups[f"expert {expert} of routed layer {layer}"] = rows
        return groups

    def stretch_score(self, rows: Tensor) -> float:
        """`score` for a small group. Its floor may be low by chance, so the whole run's is the minimum."""
        return float(self.error[rows].median() / self.floor[rows].median().maximum(self.floor.median()))

    def divergence(self) -> Tensor:
        """KL(reference ‖ engine) over the engine's tokens, the reference's best, and the rest as one.

        Where one side did not report a token, it gets the nearest probability that its ranking allows.
        """
        true = torch.where(self.known, self.true, self.true.minimum(self.given))
        best = torch.stack([self.best, self.best.minimum(self.given[:, -1])])[..., None]
        missed = best.double().exp() * ~self.has_best[:, None]
        p, q = torch.cat([torch.stack([true, self.given]).double().exp(), missed], -1)
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1).clamp(min=1e-6) for x in (p, q))
        return torch.where(self.error.isfinite(), (p * (p / q).log()).sum(1), torch.inf)


def judge(name: str, rows: Tensor, measure: Callable[[Tensor], Any], limit: float, note: str = "") -> Judged:
    if len(rows) < MIN_TOKENS:
        return Check("parity", name, "not checked", note="too few such tokens: raise --max-model-len"), rows
    return Check.of("parity", name, float(measure(rows)), None, limit, count=len(rows), note=note), rows


def parity_checks(compared: Comparison, groups: dict[str, Tensor], limit: float) -> list[Judged]:
    def ratio(statistic: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda rows: statistic(compared.error[rows]) / statistic(compared.floor[rows])

    worst = max(compared.stretches(), key=compared.stretch_score)
    first, every = compared.observations[int(worst[0])], torch.arange(len(compared.error))
    where = f"{first.phase} from position {first.position}"
    experts = sorted(compared.by_expert().items(), key=lambda group: compared.stretch_score(group[1]))
    return [
        *(judge(name, rows, compared.score, limit) for name, rows in groups.items()),
        *(judge("worst expert", rows, compared.stretch_score, limit, name) for name, rows in experts[-1:]),
        judge("worst stretch", worst, compared.stretch_score, ALLOWANCE * limit, where),
        judge("all tokens", every, compared.score, TIGHTER * limit),
        # A median misses a fault in few tokens: one expert's, or those just after a corrupted key.
        judge("80th percentile", every, ratio(lambda x: x.quantile(0.8, interpolation="higher")), limit),
        judge("mean", every, ratio(torch.mean), limit),
        judge("worst token", every, ratio(torch.max), ALLOWANCE * limit),
    ]


def lost_key_checks(compared: Comparison) -> list[Judged]:
    """A sign test of whether attention sees each block's first key, whose loss is smaller than rounding.

    A reference run with those keys masked shows which way the logprobs would move. Each token votes for the
    run that it is nearer to, weighted by how far apart the two runs are. The value is the masked run's lead,
    in standard deviations of a fair vote, so a correct engine's is near zero or below.
    """
    shift = (compared.other_run("without_edges") - compared.true).nan_to_num(0.0)
    error = (compared.given - compared.true).nan_to_num(0.0)
    vote = ((error - shift / 2) * shift).sum(1).sign()
    weight = (shift.abs().mean(1) / compared.floor.median()).clamp(max=2)

    def lead(rows: Tensor) -> Tensor:
        """Requests that repeat the same position have correlated errors, so they share one vote."""
        _, token, repeats = compared.rows[rows].unique(return_inverse=True, return_counts=True)
        votes = torch.zeros(len(repeats)).index_add(0, token, (vote * weight)[rows]) / repeats
        return (votes.sum() / votes.norm()).nan_to_num(0.0)

    seen, prefill = (weight > 0) & (compared.positions >= PAGE), compared.phase("prefill")
    masks = {"all": seen, "decode": seen & ~prefill} if seen.any() else {}
    groups = {name: mask.nonzero()[:, 0] for name, mask in masks.items()}
    return [judge(f"a block's first key, {name}", rows, lead, SIGMAS) for name, rows in groups.items()]


def conversion_cost(compared: Comparison) -> list[Check]:
    """How far converting FP8 to int8 moves the reference, as a multiple of the floor. It has no limit."""
    moved = (compared.other_run("unconverted") - compared.true).abs().nanmean(1)
    if moved.isnan().all():
        return []
    cost, note = float(moved.nanmedian() / compared.floor.median()), "the format's, not the engine's"
    return [Check.of("parity", "cost of FP8 as int8", cost, None, None, count=len(moved), note=note)]


def distance_checks(compared: Comparison, groups: dict[str, Tensor], limits: Scheme) -> list[Check]:
    """A quantized model against its float source."""
    kl, differs = compared.divergence(), 1 - compared.top1_agrees.float()
    agreement, max_differs = 1 - float(differs.mean()), ALLOWANCE * (1 - limits.top1)
    checks = [Check.of("parity", "top-1 agreement", agreement, limits.top1, None, count=len(kl))]
    for name, rows in groups.items():
        kl_check, _ = judge(f"KL, {name}", rows, lambda own: kl[own].mean(), limits.kl)
        top1_check, _ = judge(f"top-1 differs, {name}", rows, lambda own: differs[own].mean(), max_differs)
        checks += [kl_check, top1_check]
    return checks
