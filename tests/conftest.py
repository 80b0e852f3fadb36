"""Settings for the whole suite, and the rule for tests that need ../shared."""

import os

import pytest

from tests.support.paths import SHARED

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(RAY_USAGE_STATS_ENABLED="0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes and their servers already fill the cores


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="require ../shared and fail on a skip")


def pytest_collection_modifyitems(config, items):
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
