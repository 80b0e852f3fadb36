"""`tools/upstream walk` on a small history. A shell command judges each commit by the files in it."""

import re
import signal
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tools.vllm_upstream.check import explain

USED, UNUSED = "vllm/v1/core/sched/scheduler.py", "docs/page.md"
IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
# `has` looks for a word in the commit's files. `once` is true the first time that it meets its argument.
JUDGE = """
name=$(git log -1 --format=%s); echo $name >> {runs}
has() {{ cat {used} {unused} | grep -qx $1; }}
once() {{ mkdir {runs}.$1 2> /dev/null; }}
has crash && once crash && kill -KILL 0
has flaky && once $name && exit 1
has unbuildable && exit 125
! has broken
"""


class History:
    """Commits c0, c1, ... The even ones change a file that we use, and the odd ones a page of the manual."""

    def __init__(self, folder, count, **marks):
        """Each mark is a word, and the range of commits whose file holds it."""
        self.folder, self.checkout, self.runs = folder, folder / "vllm", folder / "runs"
        for file in (USED, UNUSED):
            (self.checkout / file).parent.mkdir(parents=True)
            (self.checkout / file).touch()
        self.git("init", "--initial-branch=main")
        self.git("add", ".")
        for number in range(count + 1):
            words = [word for word, span in marks.items() if number in span]
            (self.checkout / (UNUSED if number % 2 else USED)).write_text(
                "\n".join([str(number), *words, ""])
            )
            self.git("commit", "--all", "-m", f"c{number}")
            self.git("tag", f"c{number}")
        self.span = f"c0..c{count}"

    def git(self, *words):
        return subprocess.check_output(["git", *IDENTITY, *words], cwd=self.checkout, text=True)

    def walk(self, span=None):
        """The result, with `checked`: the numbers of the commits that this walk ran, in order."""
        self.runs.write_text("")
        judge = JUDGE.format(runs=self.runs, used=USED, unused=UNUSED)
        options = ["--step", "4", "--cache", self.folder / "cache", "--run", judge]
        command = [
            sys.executable,
            ROOT / "tools/upstream",
            "walk",
            self.checkout,
            span or self.span,
            *options,
        ]
        # In a session of its own, which is what the judge's `kill 0` ends.
        done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        done.checked = [int(name[1:]) for name in self.runs.read_text().split()]
        return done


def verdict(done):
    """The first bad commit and the last good one."""
    return tuple(re.search(rf"{kind} commit: (?:\w+ `)?(\w+)", done.stdout)[1] for kind in ("bad", "good"))


def test_a_sound_range_is_checked_in_steps_of_the_commits_that_matter(tmp_path):
    done = History(tmp_path, 19).walk()
    assert (done.returncode, verdict(done), done.checked) == (0, ("none", "c19"), [0, 8, 16, 19])
    assert "Of 19 commits, 9 touch what we use" in done.stdout
    assert (tmp_path / "cache/walk.md").read_text() == done.stdout


@pytest.mark.parametrize("bad", [2, 12, 18])
def test_a_break_is_bisected(tmp_path, bad):
    done = History(tmp_path, 19, broken=range(bad, 20)).walk()
    assert (done.returncode, verdict(done)) == (1, (f"c{bad}", f"c{bad - 1}"))
    assert {number for number in done.checked if number % 2} <= {bad - 1, 19}
    assert done.checked.count(bad) == 3 and "## What broke" in done.stdout


def test_a_break_in_a_commit_that_was_passed_over_is_still_found(tmp_path):
    done = History(tmp_path, 12, broken=range(5, 13, 2)).walk()
    assert verdict(done) == ("c5", "c4")


@pytest.mark.parametrize(("broken", "expected"), [((), ("none", "c16")), (range(14, 17), ("c14", "c13"))])
def test_a_flaky_run_is_no_break(tmp_path, broken, expected):
    done = History(tmp_path, 16, flaky=[8, 12], broken=broken).walk()
    assert verdict(done) == expected and done.returncode == bool(broken)
    assert re.search(r"- flaky: \w+ `c8`", done.stdout) and done.checked.count(8) == 2


def test_commits_that_cannot_be_checked_are_not_blamed(tmp_path):
    done = History(tmp_path, 8, unbuildable=[4], broken=range(6, 9, 2)).walk()
    assert verdict(done) == ("c6", "c3")
    assert re.search(r"Not known, so it may be the first bad one: \w+ `c4`", done.stdout)


@pytest.mark.parametrize("crash", [16, 12], ids=["between steps", "while bisecting"])
def test_a_killed_walk_resumes_and_leaves_the_checkout_alone(tmp_path, crash):
    history = History(tmp_path, 19, crash=[crash], broken=range(14, 20))
    (history.checkout / USED).write_text("unsaved work")
    killed, resumed, again = history.walk(), history.walk(), history.walk()
    assert killed.returncode == -signal.SIGKILL and killed.checked[-1] == crash
    assert verdict(resumed) == ("c14", "c13") and set(killed.checked) & set(resumed.checked) == {crash}
    assert not again.checked and again.stdout == resumed.stdout
    assert (
        history.git("status", "--short") == f" M {USED}\n"
        and history.git("log", "-1", "--format=%s") == "c19\n"
    )
    assert len(history.git("worktree", "list").splitlines()) == 1


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ("c2", "write GOOD..TARGET"),
        ("c3..c1", "not an earlier commit"),
        ("c0..c9", "c9 is not a commit"),
        ("c2..c4", "the start of c2..c4 does not pass"),
    ],
)
def test_a_bad_range_is_named(tmp_path, span, cause):
    done = History(tmp_path, 4, broken=[2]).walk(span)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_failed_run_is_traced_to_our_lines():
    output = """WARNING This can cause `OSError: Too many open files`
(EngineCore pid=7)   File "/src/ascend_zoo/plugin/worker/translate.py", line 71, in schedule
(EngineCore pid=7) AttributeError: 'NewRequestData' object has no attribute 'prompt_len'
ERROR tests/upstream/test_served.py::test_parity[qwen3_next] - RuntimeError"""
    assert explain(output) == [
        "`tests/upstream/test_served.py::test_parity[qwen3_next]` failed",
        "`AttributeError: 'NewRequestData' object has no attribute 'prompt_len'`",
        "Our lines in the tracebacks: ascend_zoo/plugin/worker/translate.py:71",
    ]
