"""The gates themselves: every seeded fault fails its family's gate, and every sound run passes."""

import pytest

from ascend_zoo.gates.localise import NAME
from ascend_zoo.gates.report import table
from tests.gates.faults import FAULTS
from tests.support.gated import Gated, failures, run_parity, small
from tests.support.paths import FIXTURES

FAMILIES = ("deepseek_v3_2", "deepseek_v2", "glm5", "llama", "qwen3_moe", "qwen3_next")
SOUND = [
    *((name, form, None) for name in FAMILIES for form in ("bf16", "w8a8")),
    ("deepseek_v3_2", "bf16", "mtp"),
    ("deepseek_v3_2", "fp8", None),
    ("deepseek_v3", "w8a8", None),
    ("llama", "bf16", "ngram"),
    ("qwen", "bf16", None),
    ("qwen", "fp8", None),
    ("qwen2", "w8a8", None),
    ("qwen3_next", "bf16", "ngram"),
]
SLOW = {  # left to `make test-full`, like the sound runs after each family's two
    "indexer RoPE by halves in one layer",
    "index_topk ignored",
    "routing bias lost",
    "expert groups ignored",
    "dt_bias lost in one layer",
    "padding rows write to stale slots, sparse MLA",
    "state not restored on a prefix hit",
}


def case(*values, full, shared=False):
    return pytest.param(*values, marks=[pytest.mark.full] * full + [pytest.mark.shared] * shared)


def summary(checks):
    """The check that came nearest to its limit, or went furthest past it."""
    judged = [check for name, check in checks.items() if name != NAME and check.value is not None]
    worst = max(judged, key=lambda check: check.value / (check.allowed[1] or 1))
    return f"{worst.name} | {worst.value:.1f} | {worst.allowed[1]:g}"


@pytest.mark.parametrize(
    ("seed", "name", "form", "speculation"),
    [case(n, *run, full=n > 2 * len(FAMILIES)) for n, run in enumerate(SOUND, 1)],
)
def test_a_sound_run_passes_every_check(seed, name, form, speculation):
    folder = small(name, form, seed=seed)
    gated = Gated(folder, speculation)
    checks = run_parity(folder, gated, seed=seed)
    print(f"SOUND | {name} {form} {speculation} | {summary(checks)} |")
    assert {check.status for check in checks.values()} == {"passed"}, table(list(checks.values()))
    assert ("decode past 2 x index_topk" in checks) == (name in ("deepseek_v3_2", "glm5"))
    assert "prefix hits" in checks and bool(gated.counters().drafts) == bool(speculation)


@pytest.mark.parametrize(
    "name", [case(name, full=name in SLOW, shared="-" in f.model) for name, f in FAULTS.items()]
)
def test_a_seeded_fault_fails_and_is_placed(name, monkeypatch):
    fault = FAULTS[name]
    folder = FIXTURES / fault.model if "-" in fault.model else small(*fault.model.split())
    gated = Gated(folder, fault.speculation)
    fault.seed(gated, monkeypatch)
    checks = run_parity(folder, gated)
    place = checks[NAME].note if NAME in checks else "none"
    print(f"FAULT | {name} | {fault.model} | {summary(checks)} | {place.partition(' in ')[0]} |")
    assert failures(checks).keys() - {NAME}, table(list(checks.values()))
    assert place.startswith(f"layer {fault.place}" if fault.place else "none"), checks.get(NAME)
