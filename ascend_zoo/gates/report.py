"""What a gate found: a table for people, and versioned JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1
Status = Literal["passed", "failed", "not checked"]


@dataclass(frozen=True)
class Check:
    stage: Literal["parity", "tasks", "acceptance", "engine"]
    name: str
    status: Status
    value: float | None = None
    allowed: tuple[float | None, float | None] = (None, None)  # least and greatest
    count: int | None = None  # of tokens, items or steps
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, stage: Any, name: str, value: float, least: float | None, greatest: float | None, **rest: Any
    ) -> "Check":
        """A check that passes if least <= value <= greatest. None is no bound, and NaN fails any bound."""
        within = (least is None or value >= least) and (greatest is None or value <= greatest)
        return cls(stage, name, "passed" if within else "failed", value, (least, greatest), **rest)

    def cells(self) -> list[str]:
        signed = zip((">=", "<="), self.allowed, strict=True)
        bounds = [f"{sign} {bound:.4g}" for sign, bound in signed if bound is not None]
        value = "" if self.value is None else f"{self.value:.4g}"
        status = self.status if self.status == "passed" else self.status.upper()
        return [self.stage, self.name, str(self.count or ""), value, ", ".join(bounds), status, self.note]


def verdict(checks: Sequence[Check]) -> str:
    """Only a gate that checked everything has passed."""
    statuses = {check.status for check in checks}
    if "failed" in statuses:
        return "failed"
    return "partly checked" if "not checked" in statuses else "passed"


def table(checks: Sequence[Check]) -> str:
    rows = [["Stage", "Check", "Count", "Value", "Allowed", "Result", ""], *(c.cells() for c in checks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    statuses = [check.status for check in checks]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    return "\n".join([*lines, "", f"{verdict(checks).upper()}: {counts}"])
