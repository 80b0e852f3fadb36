"""Thresholds, data folders, retrieval and acceptance, with no server."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact

from ascend_zoo.gates.acceptance import check_acceptance, judge_acceptance
from ascend_zoo.gates.engine.protocol import Counters, Request
from ascend_zoo.gates.spec import MODELS, SCHEMES, Acceptance, Retrieval, Task, read_gate
from ascend_zoo.gates.tasks.harness import load_task
from ascend_zoo.gates.tasks.scores import judge_accuracy, judge_task
from ascend_zoo.gates.tasks.stage import TaskStage, check_retrieval
from ascend_zoo.runtime.heads.drafting import NgramProposer
from tests.gates.faults import wrap
from tests.support.gated import Gated, small

GSM8K = Task(task="gsm8k", metric="exact_match", filter="strict-match", shots=1, score=0.9, source="a test")
SUMS = [{"question": f"What is {n} + {n}? 答", "answer": f"#### {2 * n}"} for n in range(3)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in SUMS)


@pytest.mark.parametrize(
    ("items", "expected", "rate"), [(1319, 0.95, 0.01), (100, 0.6, 0.05), (30, 0.87, 0.01)]
)
def test_false_alarms_and_the_detectable_drop_are_as_stated(items, expected, rate):
    check = judge_accuracy("task", expected, items, expected, 0, rate)
    drop, fewest = check.details["detectable_drop"], round(check.allowed[0] * items)
    sound, worse = (np.random.default_rng(0).binomial(items, p, 200_000) for p in (expected, expected - drop))
    assert (sound < fewest).mean() <= rate < (sound <= fewest).mean()
    assert (worse < fewest).mean() == pytest.approx(0.9, abs=0.005)
    edge = [judge_accuracy("task", right / items, items, expected, 0, rate) for right in (fewest - 1, fewest)]
    assert [each.status for each in edge] == ["failed", "passed"]


def test_a_share_beside_a_control_gets_fishers_test():
    fewest = round(100 * judge_accuracy("task", 0.9, 100, 0.9, 0, 0.01, control=100).allowed[0])
    chances = [fisher_exact([[n, 100 - n], [90, 10]], "less").pvalue for n in (fewest - 1, fewest)]
    assert chances[0] <= 0.01 < chances[1]


@pytest.mark.parametrize(
    ("scheme", "allowed"), [("float", None), ("fp8", None), ("w8a8", None), ("w4a8", "w4a8")]
)
def test_a_score_set_in_w8a8_allows_only_a_coarser_scheme_less(scheme, allowed):
    gate = read_gate(MODELS / "deepseek_v3_2" / "gate.yaml")
    stage = TaskStage(gate, None, scheme, "", None, None, 0, print)
    assert stage.allowed(gate.checkpoints[0].tasks[0]) == SCHEMES.get(allowed)


def test_a_run_that_could_not_fail_is_not_checked():
    assert judge_accuracy("task", 1.0, 3, 0.5, 0, 0.01).status == "not checked"


def test_a_quantized_model_gets_its_schemes_allowance():
    def statuses(task, value, items):
        metrics = {f"{task.metric},{task.filter}": value}
        return [judge_task(task, metrics, items, scheme, 0.01).status for scheme in (None, SCHEMES["w8a8"])]

    text = Task(task="wikitext", metric="word_perplexity", score=20, items=5, source="a test")
    assert statuses(GSM8K, 0.875, 1319) == statuses(text, 20.4, 5) == ["failed", "passed"]
    assert statuses(text, 3, 5) == statuses(text, float("nan"), 5) == ["failed"] * 2
    assert statuses(text, 20, 4) == ["not checked"] * 2


def test_no_score_or_too_short_a_context_is_not_checked(tmp_path):
    gate, client = read_gate(MODELS / "qwen3_next" / "gate.yaml"), SimpleNamespace(max_length=512)
    for split in ("test", "train"):
        (tmp_path / f"gsm8k_{split}.jsonl").write_text(LINES)
    for checkpoint, note in ((None, "no score"), (gate.checkpoints[0], "--max-model-len of 4096")):
        task, retrieval = TaskStage(gate, checkpoint, "float", "", tmp_path, None, 0, print).run(client)
        assert task.status == retrieval.status == "not checked" and note in task.note


@pytest.mark.full
def test_every_shipped_task_loads_with_its_metric_and_filter(tmp_path):
    for split in ("test", "train"):
        (tmp_path / f"gsm8k_{split}.jsonl").write_bytes(
            (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig")
        )
    choice = {"goal": "Boil water.", "sol1": "Heat it.", "sol2": "Cool it.", "label": 0}
    (tmp_path / "piqa_validation.jsonl").write_text(json.dumps(choice))
    story = {
        "activity_label": "Tea",
        "ctx_a": "It boils.",
        "ctx_b": "she",
        "endings": ["pours."],
        "label": "0",
    }
    (tmp_path / "hellaswag_validation.jsonl").write_text(json.dumps(story))
    prepared = story | {"query": "Tea: It boils. She", "choices": ["pours."], "gold": 0}
    items = {"piqa": [choice], "hellaswag": [prepared]}
    gates = [read_gate(file) for file in MODELS.glob("*/gate.yaml")]
    tasks = {(t.task, t.metric, t.filter): t for gate in gates for c in gate.checkpoints for t in c.tasks}
    for task in tasks.values():
        assert list(load_task(task, tmp_path).eval_docs) == items.get(task.task, SUMS)


@pytest.mark.parametrize(
    ("content", "change", "message"),
    [
        (None, {}, r"one file named gsm8k\*_test\*.jsonl"),
        ("", {}, "is empty"),
        (LINES[:-9], {}, "line 3"),
        (json.dumps(SUMS), {}, "one JSON object a line"),
        (LINES + '{"question": "Why?"}', {}, "line 4: its fields"),
        (LINES.replace("question", "problem"), {}, "lack a field.*question"),
        (LINES, {"metric": "acc"}, "metric: gsm8k has no 'acc'"),
        (LINES, {"filter": "strict"}, "filter: gsm8k has no 'strict'"),
    ],
)
@pytest.mark.full
def test_unusable_data_or_settings_are_named(tmp_path, content, change, message):
    (tmp_path / "gsm8k_train.jsonl").write_text(LINES)
    if content is not None:
        (tmp_path / "gsm8k_test.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_task(GSM8K.model_copy(update=change), tmp_path)


@pytest.mark.parametrize(("task", "other"), [("arc_easy", "arc_challenge"), ("gsm8k_platinum", "gsm8k")])
@pytest.mark.full
def test_a_task_never_reads_another_data_sets_file(tmp_path, task, other):
    (tmp_path / f"{other}_test.jsonl").write_text(LINES)
    with pytest.raises(ValueError, match=rf"needs one file named {task}\*_test"):
        load_task(GSM8K.model_copy(update={"task": task, "shots": 0}), tmp_path)


class Reader:
    """A server whose model copies perfectly from its last `window` tokens. A token is 3 characters."""

    max_length = 16384

    def __init__(self, window):
        self.window, self.longest = window, 0

    def map_concurrently(self, ask, items, _):
        return list(map(ask, items))

    def post(self, path, prompt, **_):
        if path == "/tokenize":
            return {"count": len(prompt) // 3}
        self.longest = max(self.longest, len(prompt) // 3)
        found = re.search(re.escape(prompt.rpartition("\n")[2]) + r"( \d+)", prompt[-3 * self.window :])
        return {"choices": [{"text": found[1] if found else " 0"}]}


@pytest.mark.parametrize(("window", "status"), [(16384, "passed"), (13000, "failed"), (50, "not checked")])
def test_retrieval_fails_a_model_that_loses_the_start_of_its_context(window, status):
    reader = Reader(window)
    assert (
        check_retrieval(reader, Retrieval(tokens=16384, items=100, score=0.97), None, 0, 0.01).status
        == status
    )
    assert status == "not checked" or 0.9 * 16384 < reader.longest < 16384 - 10


@pytest.mark.parametrize("broken", [False, True])
def test_acceptance_tells_of_a_broken_draft(broken, monkeypatch):
    """A head that knows only one token makes n-gram drafts right."""
    gated = Gated(small("llama"), "ngram")
    wrap(monkeypatch, gated.model, "compute_logits", lambda logits, *_: torch.zeros_like(logits))
    if broken:
        wrap(monkeypatch, NgramProposer, "__call__", lambda drafts, *_: drafts + torch.tensor([0, 1]))
    before, expected = gated.counters(), Acceptance(ranges=[(0.8, 1), (0.8, 1)], source="a test")
    gated.generate([Request([0] * 4, 60, None, False)] * 6)
    statuses = [check.status for check in judge_acceptance(before, gated.counters(), expected, "")]
    assert statuses == ["passed", "failed" if broken else "passed"]


def test_acceptance_counts_only_the_gates_own_steps_and_known_positions():
    before, after = Counters(0, 1000, [0, 0]), Counters(0, 1200, [170, 90])
    first, second = judge_acceptance(before, after, Acceptance(ranges=[(0.8, 0.9)], source="a test"), "")
    assert (first.status, first.value, second.status, second.value) == ("passed", 0.85, "not checked", 0.45)


def test_speculation_without_counters_is_not_checked():
    client = SimpleNamespace(traits=SimpleNamespace(speculation="mtp"), counters=lambda: Counters(0, 0, []))
    assert [check.status for check in check_acceptance(client, None)] == ["not checked"]
