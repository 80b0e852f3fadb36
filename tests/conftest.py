"""Settings for the whole suite, and the rule for tests that need ../shared."""

import gc
import json
import os
import subprocess

import pytest

from tests.support.paths import ROOT, SHARED, VIRTUAL_NPU

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(RAY_USAGE_STATS_ENABLED="0")
# The queue costs a virtual NPU a switch of threads for each launch. A few tests ask for it.
os.environ.setdefault("TASK_QUEUE_ENABLE", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes and their servers already fill the cores
# Unmapping each freed tensor and collecting among vLLM's objects would take a tenth of the time.
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(1 << 28))
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(1 << 25))
gc.set_threshold(50_000, 20, 100)

# Files that share a costly process (a server launcher, a virtual NPU, a pool of ranks), by its name.
SHARING = {
    "launcher": ("e2e/", "test_sigterm"),
    "on_npu": ("plugin/worker/", "doctor/test_operators", "runtime/test_loading"),
    "ranks": ("parallel/",),
}
LONGEST = (*(part for parts in SHARING.values() for part in parts), "gates/test_faults", "speed/", "models/")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="require ../shared and fail on a skip")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # One process runs a whole group: a file, or the quick tests that share something. Long ones go first.
    for item in items:
        shared = (name for name, parts in SHARING.items() if any(part in item.nodeid for part in parts))
        file = item.nodeid.partition("::")[0]
        item.add_marker(
            pytest.mark.xdist_group(file if item.get_closest_marker("full") else next(shared, file))
        )
    items.sort(
        key=lambda item: next((n for n, part in enumerate(LONGEST) if part in item.nodeid), len(LONGEST))
    )
    if SHARED.is_dir():
        return
    if config.getoption("--no-skips"):
        raise pytest.UsageError(f"--no-skips needs the fixtures in {SHARED}")
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("shared")])
    items[:] = [item for item in items if not item.get_closest_marker("shared")]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def on_npu():
    """Calls a function of tests/support/on_npu.py, on a virtual A3."""
    options = "--soc", "a3", "--devices", "2", "--memory", "4"
    command = [VIRTUAL_NPU, *options, "python", "-m", "tests.support.on_npu"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, text=True
    ) as process:

        def call(function, *words, **arguments):
            print(
                json.dumps([function, {"words": list(map(str, words)), **arguments}]),
                file=process.stdin,
                flush=True,
            )
            answer = json.loads(process.stdout.readline())
            assert answer, "it raised; see standard error"
            return answer

        yield call
