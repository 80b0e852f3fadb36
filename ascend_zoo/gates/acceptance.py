"""A gate's third stage checks acceptance rates, since a broken draft model does not change the output."""

from ascend_zoo.gates.engine.client import NEUTRAL, Client
from ascend_zoo.gates.engine.protocol import Counters
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Acceptance, Checkpoint

MAX_TOKENS = 256
MIN_STEPS = 100
PROMPTS = (
    "Explain how a lock on a canal lifts a boat.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2 hours and then 150 km in 3. Work out its mean speed, step by step.",
    "Write a polite letter that asks a landlord to mend a boiler.",
    "Compare TCP and UDP, and say when each is the better choice.",
    "Give a recipe for lentil soup.",
    "Why does the Moon show phases?",
    "Write an SQL query for each department's three best-paid employees, and explain it.",
    "Tell a short story about a lighthouse keeper.",
    "Solve x^2 - 5x + 6 = 0 in two different ways.",
    "What were the main causes of the Industrial Revolution?",
    "请解释一下什么是光合作用。",
)


def check_acceptance(client: Client, checkpoint: Checkpoint | None) -> list[Check]:
    """One check for each draft position, or none if the server does not use speculative decoding."""
    method, before = client.traits.speculation, client.counters()
    if not before.accepted:
        note = "the server publishes no counters: leave out --disable-log-stats"
        return [Check("acceptance", method, "not checked", note=note)] if method else []

    def ask(prompt: str) -> None:
        messages, length = [{"role": "user", "content": prompt}], min(MAX_TOKENS, client.max_length // 2)
        client.post("/v1/chat/completions", messages=messages, max_tokens=length, temperature=0, **NEUTRAL)

    client.map_concurrently(ask, PROMPTS, "acceptance")
    expected = checkpoint.acceptance.get(method) if checkpoint and method else None
    why = f"gate.yaml has no {method} range for this checkpoint" if method else "give --speculative-config"
    return judge_acceptance(before, client.counters(), expected, why)


def judge_acceptance(before: Counters, after: Counters, expected: Acceptance | None, why: str) -> list[Check]:
    """A position's rate is the share of all steps that accepted it. `why` explains a missing range."""
    steps, checks = after.drafts - before.drafts, []
    for position, (old, new) in enumerate(zip(before.accepted, after.accepted, strict=True)):
        name, rate = f"draft position {position + 1}", (new - old) / max(steps, 1)
        if expected is None or position >= len(expected.ranges):
            note = "gate.yaml has no range for it" if expected else why
        elif 0 < steps < MIN_STEPS:
            note = "too few steps"
        else:
            low, high = expected.ranges[position]
            details = {"source": expected.source}
            checks.append(Check.of("acceptance", name, rate, low, high, count=steps, details=details))
            continue
        checks.append(Check("acceptance", name, "not checked", rate, count=steps, note=note))
    return checks
