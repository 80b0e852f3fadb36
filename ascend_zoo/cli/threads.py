"""Keeps the CPU threads of a command, and of any server that it starts, from spinning on shared cores."""

import os

# How long an idle thread of GNU OpenMP spins before it sleeps. The default of 300,000 takes milliseconds, and
# on shared cores each operator may wait that long for a thread that has no core. `vllm serve` keeps the
# default, which is a little faster on free cores.
SPINS = 3000


def limit_spinning() -> None:
    """Call it before torch is imported, which is when OpenMP reads its settings."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
