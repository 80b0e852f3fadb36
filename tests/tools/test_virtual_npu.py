import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.paths import ROOT, VIRTUAL_NPU
from tests.support.virtual_npu import run_on_device
from tools.virtual_npu import launch

HERE = Path(__file__).parent


def run(*args, **options):
    return subprocess.run([VIRTUAL_NPU, *args], capture_output=True, text=True, **options)


def test_checks_on_the_device(tmp_path):
    trace = tmp_path / "trace"
    run_on_device(HERE / "on_device.py", trace)
    line = r"(launch|wait|replay|collective|aicpu) \S+|copy \S+ \d+"
    assert [event for event in trace.read_text().splitlines() if not re.fullmatch(line, event)] == []


@pytest.mark.full
def test_child_processes_share_the_options_and_the_trace(tmp_path):
    (tmp_path / "trace").write_text("earlier\n")
    options = ["--trace", "trace", "--memory", "0.5", "--devices", "4", "--soc", "a3"]
    allocator = "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"
    settings = [allocator, "ASCEND_RT_VISIBLE_DEVICES=1,3", "GLOO_SOCKET_IFNAME=lo", "TASK_QUEUE_ENABLE=1"]
    command = ["env", "--chdir=/", *settings, "python", HERE / "two_ranks.py", tmp_path / "store"]
    result = run(*options, *command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines = (tmp_path / "trace").read_text().splitlines()
    assert lines[0] == "earlier" and "communicator 2x200MiB" in lines
    assert Counter(line for line in lines if line.startswith(("collective", "replay"))) == {
        "collective allgather_base": 2,
        "collective alltoall_base": 4,
        "collective broadcast": 2,
        "collective send": 1,
        "collective recv": 1,
        "collective capture:send": 1,
        "collective capture:recv": 1,
        "collective reduce_scatter_base": 2,
        "collective capture:allreduce": 2,
        "replay graph": 2,
    }


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM), ("kill -PIPE $$", -signal.SIGPIPE)],
)
def test_exit_status_and_signals_pass_through(script, status):
    assert run("sh", "-c", script).returncode == status


def test_python_is_the_checkouts_and_loads_nothing_unasked():
    script = "import sys; print(sys.prefix, {'torch', 'virtual_npu'} & set(sys.modules))"
    assert run("python", "-c", script).stdout == f"{ROOT / '.venv'} set()\n"


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ([], 2, "give a command"),
        (["--memory", "0", "true"], 2, "--memory must be"),
        (["--devices", "0", "true"], 2, "--devices must be"),
        (["--trace", HERE, "true"], 2, "cannot write the trace"),
        (["no-such-command"], 127, "cannot run no-such-command"),
    ],
)
def test_bad_usage_names_the_cause(args, status, message):
    result = run(*args)
    assert result.returncode == status
    assert message in result.stderr


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="needs gcc"):
        launch.build_cann(tmp_path, tmp_path)


def test_a_build_happens_once_for_each_recipe_and_survives_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "CACHE", tmp_path)
    builds = []

    def interrupted(out):
        (out / "half").touch()
        raise KeyboardInterrupt

    def make(out):
        builds.append(out)
        subprocess.run(["touch", out / "whole"], check=True)

    with pytest.raises(KeyboardInterrupt):
        launch.cached("part", "old", interrupted)
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda recipe: launch.cached("part", recipe, make), ["old", "new"] * 4))
    assert len(builds) == 2
    assert [[file.name for file in folder.iterdir()] for folder in folders] == [["whole"]] * 2
