"""Judges one vLLM: first the contract, and unless that breaks, the end-to-end set."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tools.vllm_upstream import ROOT, ToolError
from tools.vllm_upstream.contract import bullets, findings
from tools.vllm_upstream.environments import checkout_environment, release_environment

SERVED = "tests/upstream/test_hooks.py tests/upstream/test_served.py"
UNTESTABLE = 125  # as for `git bisect run`


@dataclass
class Options:
    cache: str
    quick: bool = False
    tests: str = SERVED
    run: str | None = None  # a shell command that takes the place of both checks
    retries: int = 2


@dataclass
class Verdict:
    outcome: str  # passed, flaky, broke or untestable
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def good(self) -> bool:
        return self.outcome in ("passed", "flaky")

    def details(self) -> str:
        heading = {"flaky": "Failed, then passed", "untestable": "Could not be checked"}
        sections = {heading.get(self.outcome, "What broke"): self.faults, "Other changes": self.notes}
        return "".join(f"\n## {title}\n\n{bullets(items)}" for title, items in sections.items() if items)


def judge(root: Path, options: Options, version: str | None = None) -> Verdict:
    """`root` holds the source: a checkout, or the release `version`."""
    cache = Path(options.cache)
    if options.run:
        return with_retries(partial(run_command, options.run, root, cache), options.retries)
    found = findings(root)
    faults, notes = ([str(each) for each in found if each.breaks == breaks] for breaks in (True, False))
    if faults or options.quick:
        return Verdict("broke" if faults else "passed", faults, notes)
    python = release_environment(version, cache) if version else checkout_environment(root, cache)
    verdict = with_retries(partial(run_tests, python, None if version else root, options), options.retries)
    verdict.notes = notes
    return verdict


def with_retries(attempt: Callable[[], list[str]], retries: int) -> Verdict:
    """A break fails every time. What passes even once is flaky."""
    if not (faults := attempt()):
        return Verdict("passed")
    return Verdict("broke" if all(attempt() for _ in range(retries)) else "flaky", faults)


def logged(command: list[str], cwd: Path, cache: Path, env: dict[str, str] | None = None) -> tuple[int, Path]:
    (cache / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cache / "logs", suffix=".log", delete=False) as log:
        done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    return done.returncode, Path(log.name)


def run_command(command: str, root: Path, cache: Path) -> list[str]:
    status, log = logged(["sh", "-c", command], root, cache)
    if status in (UNTESTABLE, 126, 127):  # the shell's own: it could not run the command
        raise ToolError(f"The command ended with status {status}; see {log}")
    return [f"The command ended with status {status}. Its output is in {log}"] if status else []


def run_tests(python: Path, checkout: Path | None, options: Options) -> list[str]:
    env = os.environ | {"PYTHONPATH": str(checkout or "")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # the environment compiles only what it imports, and once
    command = [str(python), "-m", "pytest", "-x", "-p", "no:cacheprovider", *shlex.split(options.tests)]
    status, log = logged(command, ROOT, Path(options.cache), env)
    if status in (4, 5):
        raise ToolError(f"pytest found nothing to run in {options.tests!r}; see {log}")
    return [*explain(log.read_text(errors="replace")), f"The whole output is in {log}"] if status else []


def explain(output: str) -> list[str]:
    """The tests that failed, the errors that they or their servers printed, and our lines on the way."""
    tests = re.findall(r"^(?:FAILED|ERROR) (tests/\S+)", output, re.M)
    errors = re.findall(r"\b[A-Z]\w*(?:Error|Exception): .{1,300}", re.sub(r".*WARNING.*", "", output))
    frames = re.findall(r'(ascend_zoo/[\w/]+\.py)(?:", line |:)(\d+)', output)
    lines = ", ".join(dict.fromkeys(f"{file}:{line}" for file, line in frames))
    return [
        *(f"`{test}` failed" for test in tests),
        *(f"`{error}`" for error in list(dict.fromkeys(errors))[:4]),
        *([f"Our lines in the tracebacks: {lines}"] if lines else []),
    ]
