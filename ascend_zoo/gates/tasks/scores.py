"""Judges a score: the threshold follows from the number of items and the false-alarm rate."""

from typing import Any

from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Scheme, Task

POWER = 0.9  # a drop is detectable if it would fail the check this often
FLOAT_PERPLEXITY_RISE = 0.005


def judge_accuracy(
    name: str, share: float, items: int, expected: float, allowance: float, false_alarm: float, **details: Any
) -> Check:
    """An exact one-sided test of whether the accuracy `share` is below `expected` - `allowance`.

    It is a binomial test, or Fisher's if `expected` was itself measured on as many `control` items.
    """
    from scipy.stats import beta, binom, hypergeom

    sound = max(expected - allowance, 0)
    fewest = int(binom.ppf(false_alarm, items, sound))
    if details.get("control"):
        right = round(sound * items)
        fewest = sum(int(hypergeom.cdf(n, 2 * items, right + n, items) <= false_alarm) for n in range(right))
    details |= {"expected": expected, "allowance": allowance, "false_alarm": false_alarm}
    if fewest <= 0:
        note = f"so few items could not fail, at an expected {expected:.3f}"
        return Check("tasks", name, "not checked", share, count=items, note=note, details=details)
    drop = expected - float(beta.ppf(1 - POWER, fewest, items - fewest + 1))
    note = f"expected {expected:.3f}; detects a drop of {100 * drop:.1f} points"
    details |= {"detectable_drop": drop, "power": POWER}
    share = round(share * items) / items
    return Check.of("tasks", name, share, fewest / items, None, count=items, note=note, details=details)


def judge_task(
    task: Task, metrics: dict[str, Any], items: int, scheme: Scheme | None, false_alarm: float
) -> Check:
    """`scheme` is None if the model gets no allowance."""
    name, value = f"{task.task} {task.metric}", float(metrics[f"{task.metric},{task.filter}"])
    details = {"settings": task.model_dump(exclude_none=True), "metrics": metrics}
    if not task.is_perplexity:
        allowance = task.slack + (scheme.score_drop if scheme else 0)
        return judge_accuracy(name, value, items, task.score, allowance, false_alarm, **details)
    if task.items not in (None, items):  # texts differ far more than models do
        note = f"the expected perplexity is that of {task.items} items"
        return Check("tasks", name, "not checked", value, count=items, note=note, details=details)
    rise = task.slack + (scheme.perplexity_rise if scheme else FLOAT_PERPLEXITY_RISE)
    note = f"expected {task.score:.4g}; detects a rise of {rise:.1%}"
    bounds = task.score * (1 - rise), task.score * (1 + rise)  # a much lower value means a causal-mask leak
    return Check.of("tasks", name, value, *bounds, count=items, note=note, details=details)
