"""Goes through a range of vLLM's commits in steps, and bisects the first step that breaks."""

import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from tools.vllm_upstream import ROOT, ToolError
from tools.vllm_upstream.check import UNTESTABLE, Options, Verdict, judge
from tools.vllm_upstream.contract import RECORD, Record, bullets

# Besides the files that the contract reads: the code that drives a worker, and the dependencies.
ENGINE = (
    "requirements/common.txt",
    "requirements/cuda.txt",
    "vllm/config",
    "vllm/distributed/kv_transfer/kv_connector/v1/offloading",
    "vllm/engine",
    "vllm/model_executor/models/interfaces*.py",
    "vllm/plugins",
    "vllm/v1/core",
    "vllm/v1/engine",
    "vllm/v1/executor",
    "vllm/v1/structured_output",
)


def git(folder: Path, *arguments: str | Path, check: bool = True) -> str:
    done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode and check:
        raise ToolError(f"git {arguments[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()


class Ledger:
    """The verdicts so far. A walk resumes from them while our code and the options stay the same."""

    def __init__(self, path: Path) -> None:
        self.path, stored = path, json.loads(path.read_text())
        self.options = Options(**stored["options"])
        self.verdicts = {commit: Verdict(**verdict) for commit, verdict in stored["verdicts"].items()}

    @classmethod
    def open(cls, options: Options) -> "Ledger":
        digest = hashlib.sha256(repr(options).encode() + RECORD.read_bytes())
        for folder in ("ascend_zoo", "tests", "tools"):
            for path in sorted((ROOT / folder).rglob("*.py")):
                digest.update(path.read_bytes())
        path = Path(options.cache, "walks", f"{digest.hexdigest()[:12]}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            save(path, options, {})
        ledger = cls(path)
        # What could not be checked may have met an outage, so it gets another try.
        ledger.verdicts = {
            c: verdict for c, verdict in ledger.verdicts.items() if verdict.outcome != "untestable"
        }
        save(path, options, ledger.verdicts)
        return ledger

    def verdict(self, tree: Path) -> Verdict:
        """Of the commit that is checked out."""
        if (commit := git(tree, "rev-parse", "HEAD")) not in self.verdicts:
            try:
                self.verdicts[commit] = judge(tree, self.options)
            except ToolError as error:
                self.verdicts[commit] = Verdict("untestable", [str(error)])
            save(self.path, self.options, self.verdicts)
            print(f"{commit[:10]} {self.verdicts[commit].outcome}", file=sys.stderr)
        return self.verdicts[commit]


def save(path: Path, options: Options, verdicts: dict[str, Verdict]) -> None:
    stored = {"options": asdict(options), "verdicts": {c: asdict(verdict) for c, verdict in verdicts.items()}}
    path.with_suffix(".partial").write_text(json.dumps(stored, indent=1))
    path.with_suffix(".partial").replace(path)


def bisect_step(ledger: Path) -> int:
    """What `git bisect run` runs, in the tree."""
    outcome = Ledger(ledger).verdict(Path.cwd()).outcome
    return {"broke": 1, "untestable": UNTESTABLE}.get(outcome, 0)


@contextmanager
def spare_tree(checkout: Path, tree: Path, commit: str) -> Iterator[None]:
    """The checkout keeps its own files, branch and bisection. A killed walk may have left this tree."""
    shutil.rmtree(tree, ignore_errors=True)
    git(checkout, "worktree", "add", "--force", "--detach", tree, commit)
    try:
        yield
    finally:
        git(checkout, "worktree", "remove", "--force", tree)


class Walk:
    def __init__(self, checkout: Path, span: str, options: Options) -> None:
        ends = span.split("..")
        if len(ends) != 2 or not all(ends) or "..." in span:
            raise ToolError(f"{span} is not a range; write GOOD..TARGET")
        self.checkout, self.span, self.paths = checkout, span, [*ENGINE, *Record.read().files]
        good, target = (self.resolve(name) for name in ends)
        later = self.between(good, target, [])
        if not later or git(checkout, "rev-parse", f"{later[0]}^", check=False) != good:
            raise ToolError(
                f"{ends[0]} is not an earlier commit on the first-parent line of {ends[1]}. "
                "For a tag on a release branch, start from `git merge-base` of the two"
            )
        self.commits, self.relevant = [good, *later], self.between(good, target, self.paths)
        self.ledger = Ledger.open(options)
        self.tree = self.ledger.path.with_suffix(".tree")

    def resolve(self, name: str) -> str:
        wanted = "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
        if not (commit := git(self.checkout, *wanted, check=False)):
            raise ToolError(f"{name} is not a commit in {self.checkout}; give a git checkout that has it")
        return commit

    def between(self, after: str, last: str, paths: list[str]) -> list[str]:
        return git(
            self.checkout, "rev-list", "--first-parent", "--reverse", f"{after}..{last}", "--", *paths
        ).split()

    def visit(self, commit: str) -> Verdict:
        if commit not in self.ledger.verdicts:
            git(self.tree, "checkout", "--force", "--detach", commit)
            self.ledger.verdict(self.tree)
        return self.ledger.verdicts[commit]

    def run(self, step: int) -> None:
        start, target = self.commits[0], self.commits[-1]
        with spare_tree(self.checkout, self.tree, start):
            if not (first := self.visit(start)).good:
                raise ToolError(f"the start of {self.span} does not pass; begin earlier.\n{first.details()}")
            if any(
                self.visit(commit).outcome == "broke" for commit in [*self.relevant[step - 1 :: step], target]
            ):
                self.bisect(self.paths)
                # The commit before may be one that was passed over. If it breaks too, all of them count.
                self.visit(self.commits[self.commits.index(self.bracket()[1]) - 1])
                self.bisect([])

    def bracket(self) -> tuple[str, str | None]:
        """The first commit known to break, if any, after the last one before it that is known to pass."""
        good = self.commits[0]
        for commit in filter(self.ledger.verdicts.__contains__, self.commits):
            if self.ledger.verdicts[commit].outcome == "broke":
                return good, commit
            good = commit if self.ledger.verdicts[commit].good else good
        return good, None

    def bisect(self, paths: list[str]) -> None:
        good, bad = self.bracket()
        if not self.between(good, f"{bad}^", paths):
            return
        git(self.tree, "bisect", "start", "--first-parent", bad, good, "--", *paths)
        step = [sys.executable, ROOT / "tools" / "upstream", "bisect-step", self.ledger.path]
        # Its status tells nothing that the ledger does not: it also fails among untestable commits.
        subprocess.run(["git", "bisect", "run", *step], cwd=self.tree, stdout=subprocess.DEVNULL)
        git(self.tree, "bisect", "reset")
        self.ledger = Ledger(self.ledger.path)

    def title(self, commit: str) -> str:
        subject = git(self.checkout, "log", "-1", "--format=%s", commit).replace("`", "'")
        return f"{commit[:10]} `{subject}`"

    def summary(self) -> str:
        verdicts, (good, bad) = self.ledger.verdicts, self.bracket()
        checked = [commit for commit in self.commits if commit in verdicts]
        unknown = self.commits[self.commits.index(good) + 1 : self.commits.index(bad) if bad else None]
        facts = [
            f"First bad commit: {self.title(bad) if bad else 'none'}",
            f"Last good commit: {self.title(good)}",
            *(f"Not known, so it may be the first bad one: {self.title(commit)}" for commit in unknown),
            f"Of {len(self.commits) - 1} commits, {len(self.relevant)} touch what we use. "
            f"{len(checked) - 1} were checked, and the start",
        ]
        rows = [
            ": ".join([f"{verdicts[commit].outcome}", self.title(commit)])
            + (f". {verdicts[commit].faults[0]}" if verdicts[commit].faults and commit != bad else "")
            for commit in checked
        ]
        details = verdicts[bad or good].details()
        return f"# vLLM {self.span}\n\n{bullets(facts)}{details}\n## Commits checked\n\n{bullets(rows)}"
