"""Runs a file of tests inside the virtual NPU, in a process of its own."""

import subprocess

from tests.support.paths import ROOT, VIRTUAL_NPU


def run_on_device(tests, trace):
    command = [VIRTUAL_NPU, "--trace", trace, "pytest", "-q", "-p", "no:cacheprovider", tests]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
