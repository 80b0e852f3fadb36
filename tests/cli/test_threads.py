"""What OpenMP itself says that it will do in a command's process."""

import os
import subprocess
import sys

import pytest

COMMAND = """
from ascend_zoo.cli import main
try:
    main(["--help"])
except SystemExit:
    import torch
"""


@pytest.mark.parametrize(
    ("given", "spins"), [({}, 3000), pytest.param({"OMP_WAIT_POLICY": "passive"}, 0, marks=pytest.mark.full)]
)
def test_idle_threads_soon_sleep_unless_the_user_chose(given, spins):
    env = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    env |= given | {"OMP_DISPLAY_ENV": "verbose"}
    shown = subprocess.run(
        [sys.executable, "-c", COMMAND], env=env, capture_output=True, text=True, check=True
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr
