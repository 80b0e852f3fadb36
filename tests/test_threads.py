"""What OpenMP itself says that it will do, in a process that the plugin or the command starts."""

import os
import subprocess
import sys

import pytest

SHOW = """
import os, subprocess, sys
subprocess.run([sys.executable, "-c", "import torch"], env=os.environ | {"OMP_DISPLAY_ENV": "verbose"})
"""
STARTS = {
    "plugin": "import vllm.config, ascend_zoo.plugin.platform",
    "command": "from ascend_zoo.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass",
}


@pytest.mark.parametrize(
    ("start", "given", "spins"),
    [
        ("command", {}, 3000),
        pytest.param("plugin", {}, 3000, marks=pytest.mark.full),
        pytest.param("command", {"OMP_WAIT_POLICY": "passive"}, 0, marks=pytest.mark.full),
    ],
)
def test_idle_threads_soon_sleep_unless_the_user_chose(start, given, spins):
    env = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"} | given
    code = STARTS[start] + SHOW
    shown = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr
