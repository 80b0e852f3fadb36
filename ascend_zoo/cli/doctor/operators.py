"""The operators, a graph and the collectives, tried in processes that a fault of the device may end."""

import json
import math
import multiprocessing
import os
import re
import shlex
import tempfile
import traceback
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ascend_zoo.cli.doctor.comparison import TOLERANCE, Compared
from ascend_zoo.cli.doctor.fit import Fit
from ascend_zoo.cli.doctor.host import last_words
from ascend_zoo.cli.doctor.rehearsal import COLLECTIVE, GRAPH, STEP, UNPROVEN, Rank, Rehearsal
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.kernels.host import TWINS
from ascend_zoo.parallel import Layout
from ascend_zoo.plugin.settings import Settings
from ascend_zoo.plugin.sizing import flags
from ascend_zoo.runtime.dry_run import Call

MOST_LAYERS = 8
SILENT_SECONDS = 300  # with no word from any rank, the rehearsal hangs
REPORT_IT = "Please attach the report to a bug."


@dataclass
class Outcome:
    compared: list[Compared] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)  # the worst of each thing tried, over all ranks
    faults: dict[str, str] = field(default_factory=dict)  # what raised, crashed or hung, and how
    log: str = ""

    def note(self, what: str, error: float) -> None:
        self.errors[what] = max(error, self.errors.get(what, 0))

    @property
    def failed(self) -> dict[str, str]:
        wrong = {
            what: f"Its results are off by {error:.1%}"
            if error < math.inf
            else "Its results are NaN or misshapen"
            for what, error in self.errors.items()
            if error > TOLERANCE
        }
        return wrong | self.faults


def examine(fit: Fit, report: Report) -> None:
    """Each operator that fails goes plain and the rehearsal starts again, so the way out is tried too."""
    calls = [call for stage in fit.stages(fit.layout) for call in stage.calls if call.kind == "vendor"]
    layout = on_this_host(fit.layout, fit.machine.devices, layers_for(calls))
    text = f"The first {layout.stage_layers[0]} layers with random weights, at {flags(layout)}."
    cut = (layout.tp, layout.dp) != (fit.layout.tp, fit.layout.dp)
    report.note(
        "operators", "rehearsal", text + " This host has too few devices for the launch's shapes." * cut
    )
    asked = Settings.read(fit.config.additional_config).plain_ops
    plain, broken, errors = list(asked), dict[str, str](), dict[str, float]()
    while True:
        outcome = rehearse(fit, layout, plain)
        report.operators += records(outcome, plain)
        errors = outcome.errors | errors
        newly = {name: why for name, why in outcome.failed.items() if name in TWINS and name not in plain}
        if not newly:
            break
        broken |= newly
        plain += newly
    way_out = setting(fit.additional_config, plain)
    if outcome.failed:
        way_out += " The rehearsal still fails with it."
    for name in sorted({call.name for call in calls} | TWINS.keys() & errors | broken.keys(), key=priority):
        if name in broken:
            report.fail("operators", name, f"{broken[name].rstrip('.')}.", way_out)
        elif name in outcome.failed:
            report.fail("operators", name, f"As plain torch: {outcome.failed[name].rstrip('.')}.", REPORT_IT)
        elif name in errors:
            report.ok(
                "operators",
                name,
                f"Within {errors[name]:.2%} of its twin{', as plain torch' * (name in asked)}.",
            )
        else:
            report.warn(
                "operators", name, "The rehearsal did not reach it.", "Compare answers after start-up."
            )
    report_the_rest(outcome, layout, report)


def report_the_rest(outcome: Outcome, layout: Layout, report: Report) -> None:
    passes = {
        STEP: "",
        GRAPH: "Replayed decodes give the logits of eager ones.",
        COLLECTIVE: f"All four kinds give the right values in a group of {layout.ranks}.",
    }
    remedies = {
        STEP: f"It failed outside the fused operators, so plain_ops cannot help. {REPORT_IT}",
        GRAPH: "Add --enforce-eager.",
        COLLECTIVE: "Check the links with `hccn_tool`, the HCCL_* variables, and that HCCL's ports are free.",
    }
    for what, text in passes.items():
        if what in outcome.failed:
            tell = report.warn if what == COLLECTIVE and layout.ranks == 1 else report.fail
            tell("operators", what, f"{outcome.failed[what].rstrip('.')}.", remedies[what])
        elif what in outcome.errors:
            report.ok("operators", what, text)
        elif text:
            report.note("operators", what, "Not run: the launch is eager, or something failed before it.")


def priority(name: str) -> tuple[int, str]:
    return UNPROVEN.index(name) if name in UNPROVEN else len(UNPROVEN), name


def setting(given: dict[str, Any], plain: list[str]) -> str:
    """vLLM keeps only the last --additional-config, so this one holds the launch's other keys too."""
    whole = shlex.quote(json.dumps(given | {"plain_ops": plain}))
    return f"Serve with --additional-config {whole}, which is slower."


def records(outcome: Outcome, plain: list[str]) -> list[dict[str, Any]]:
    calls = [
        each._asdict()
        | {"error": each.error if each.error < math.inf else None, "passed": each.error <= TOLERANCE}
        for each in outcome.compared
    ]
    faults = [
        {"operator": what, "passed": False, "fault": how, "log": outcome.log}
        for what, how in outcome.faults.items()
    ]
    return [record | {"plain_ops": list(plain)} for record in calls + faults]


def layers_for(calls: list[Call]) -> int:
    """How many leading layers make every form of call that the model has."""
    first: dict[str, int] = {}
    for call in calls:
        if found := re.match(r"model\.layers\.(\d+)", call.layer):
            first.setdefault(f"{call.name}{[(x.shape, x.dtype) for x in call.results]}", int(found[1]))
    return 1 + max(number for number in first.values() if number < MOST_LAYERS)


def on_this_host(layout: Layout, devices: int, layers: int) -> Layout:
    """One stage of the layout, with fewer replicas and then fewer tensor ranks if it spans hosts."""
    tp = layout.tp if layout.tp <= devices else math.gcd(layout.tp, 1 << devices.bit_length() - 1)
    return replace(layout, tp=tp, dp=min(layout.dp, devices // tp), pp=1, stage_layers=(layers,))


def rehearse(fit: Fit, layout: Layout, plain: list[str]) -> Outcome:
    context, outcome = multiprocessing.get_context("fork"), Outcome()
    with tempfile.TemporaryDirectory() as scratch:
        rehearsal = Rehearsal(fit.config, fit.options, layout, plain, Path(scratch, "store").as_uri())
        log, pipes, processes = Path(scratch, "log"), [], []
        try:
            for rank in range(layout.ranks):
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=take_part, args=(rehearsal, rank, theirs, log)))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            listen(pipes, outcome, log)
        finally:
            for process in processes:
                process.kill()
                process.join()
        outcome.log = log.read_text(errors="replace")[-8000:]
    return outcome


def take_part(rehearsal: Rehearsal, rank: int, parent: Connection, log: Path) -> None:
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        Rank(rehearsal, rank, parent).run()
        parent.send(("done", None))
    except Exception as error:
        traceback.print_exc()
        parent.send(("raised", " ".join(f"{type(error).__name__}: {error}".split())[:1000]))
    parent.recv()  # a rank that ended now would make its peers fail too


def listen(pipes: list[Any], outcome: Outcome, log: Path) -> None:
    """Until all ranks are done, or one fails."""
    doing, compared_all = dict.fromkeys(pipes, STEP), 0
    while doing:
        if not (ready := wait(list(doing), SILENT_SECONDS)):
            what = next((what for what in doing.values() if what != STEP), STEP)
            outcome.faults[what] = f"It did not end in {SILENT_SECONDS} s"
            return
        pipe: Any = ready[0]
        try:
            kind, content = pipe.recv()
        except (EOFError, ConnectionError):
            kind, content = (
                "raised",
                f"It ended the process. {last_words(log.read_text(errors='replace'))}".strip(),
            )
        if kind == "raised":
            outcome.faults[doing[pipe]] = content
            return
        if kind == "done":
            del doing[pipe]
        elif kind == "doing":
            doing[pipe] = content
        elif kind == "compared":
            outcome.note(content.operator, content.error)
            if content.error > TOLERANCE or pipe is pipes[0]:
                outcome.compared.append(content)
        elif kind == "operators":  # a graph of wrong operators would prove nothing
            compared_all += 1
            if compared_all == len(pipes) and outcome.failed:
                return
            for each in pipes * (compared_all == len(pipes)):
                each.send("go on")
        else:
            outcome.note(kind, content)
