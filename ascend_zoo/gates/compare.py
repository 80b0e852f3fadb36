"""An engine's log-probabilities beside the reference's, and the groups of tokens that are judged apart."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_zoo.gates.engine import TOP
from ascend_zoo.gates.expected import Truth
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Scheme
from ascend_zoo.gates.workload import PAGE, Observation, thresholds

FEWEST = 12  # tokens, for a median to mean something
STRETCH = 32
STRETCH_ALLOWANCE = 2  # the worst of many small groups scatters more than one large group


class Comparison:
    """Tensors have a row for each observation."""

    def __init__(self, observations: Sequence[Observation], truths: Sequence[Truth]) -> None:
        self.observations = observations
        self.positions = torch.tensor([each.position for each in observations])
        self.cases = torch.tensor([each.case for each in observations])
        starts = torch.tensor([0, *(len(truth.floor) for truth in truths)]).cumsum(0)
        rows = starts[self.cases] + self.positions
        likeliest, logprobs, self.floor = (torch.cat([t[part] for t in truths])[rows] for part in range(3))

        # An engine that reports too few tokens gets NaN for the rest, which fails as any NaN does.
        ranked = [sorted(each.row.items(), key=lambda item: -item[1]) for each in observations]
        pairs = torch.tensor([(row + [(-1, torch.nan)] * TOP)[:TOP] for row in ranked], dtype=torch.float64)
        tokens, self.given = pairs[..., 0].int(), pairs[..., 1].float()
        self.known, place = (tokens[:, :, None] == likeliest[:, None, :]).max(-1)
        # A token that the reference did not keep is at most as likely as the last that it did.
        self.true = torch.where(self.known, logprobs.gather(1, place), logprobs[:, -1:])
        self.error = (self.given - self.true).abs().mean(1).nan_to_num(torch.inf, torch.inf)
        self.same_first = ((tokens == likeliest[:, :1]) & (self.given == self.given[:, :1])).any(1)

    def phase(self, name: str) -> Tensor:
        return torch.tensor([each.phase == name for each in self.observations])

    def score(self, rows: Tensor) -> float:
        return float(self.error[rows].median() / self.floor[rows].median())

    def regimes(self, config: dict[str, Any], phases: Sequence[str]) -> dict[str, Tensor]:
        """A median sees only a fault in most of its tokens, so each place where faults live has its own."""
        regimes = {name: self.phase(name) for name in phases}
        regimes["block edges"] = ((self.positions + 2) % PAGE < 4) & (self.positions > 2)
        for what, first in thresholds(config).items():
            late = self.positions >= first
            regimes |= {
                f"{name} past {what}": regimes[name] & late for name in phases if name != "full batch"
            }
        return regimes

    def stretches(self) -> Iterator[Tensor]:
        """Runs of neighbouring tokens in one request and phase."""
        runs: dict[tuple[int, str], list[int]] = {}
        for row, each in enumerate(self.observations):
            runs.setdefault((each.request, each.phase), []).append(row)
        for rows in runs.values():
            if len(rows) >= FEWEST:
                yield from torch.tensor(rows).tensor_split(-(-len(rows) // STRETCH))

    def stretch_score(self, rows: Tensor) -> float:
        """So few tokens may have a low floor by luck, so the whole run's is the least that counts."""
        return float(self.error[rows].median() / self.floor[rows].median().maximum(self.floor.median()))

    def divergence(self) -> Tensor:
        """KL(reference ‖ engine) with the unreported tokens as one outcome: a lower bound on the whole."""
        true, given = (torch.where(self.known, x.double().exp(), 0) for x in (self.true, self.given))
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1).clamp(min=1e-6) for x in (true, given))
        return torch.where(self.error.isfinite(), (p * (p / q).log()).sum(1), torch.inf)


def too_few(name: str) -> Check:
    return Check("parity", name, "not checked", note="too few such tokens: raise --max-model-len")


def parity_checks(
    compared: Comparison, regimes: dict[str, Tensor], limit: float
) -> list[tuple[Check, Tensor]]:
    """Each check with the rows that it judged."""
    judged = []
    for name, mask in regimes.items():
        rows = mask.nonzero()[:, 0]
        if len(rows) < FEWEST:
            judged.append((too_few(name), rows))
        else:
            details = {
                "error": float(compared.error[rows].median()),
                "floor": float(compared.floor[rows].median()),
            }
            check = Check.of(
                "parity", name, compared.score(rows), None, limit, count=len(rows), details=details
            )
            judged.append((check, rows))

    rows = max(compared.stretches(), key=compared.stretch_score)
    first, allowed = compared.observations[rows[0]], STRETCH_ALLOWANCE * limit
    where = {"count": len(rows), "note": f"{first.phase} from position {first.position}"}
    judged.append(
        (Check.of("parity", "worst stretch", compared.stretch_score(rows), None, allowed, **where), rows)
    )

    # A mean sees a few tokens that are far off, which no median does.
    mean, rows = float(compared.error.mean() / compared.floor.mean()), torch.arange(len(compared.error))
    return [*judged, (Check.of("parity", "mean of all", mean, None, limit, count=len(rows)), rows)]


def distance_checks(compared: Comparison, regimes: dict[str, Tensor], limits: Scheme) -> list[Check]:
    """A quantized model against its float source."""
    checks, divergence = [], compared.divergence()
    for name, mask in regimes.items():
        if (count := int(mask.sum())) < FEWEST:
            checks.append(too_few(f"KL, {name}"))
        else:
            checks.append(
                Check.of(
                    "parity", f"KL, {name}", float(divergence[mask].mean()), None, limits.kl, count=count
                )
            )
    agreement = float(compared.same_first.float().mean())
    return [
        *checks,
        Check.of("parity", "top-1 agreement", agreement, limits.top1, None, count=len(divergence)),
    ]
