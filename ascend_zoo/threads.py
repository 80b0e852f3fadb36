"""Keeps torch's CPU threads from spinning on cores that other programs need."""

import os

# How long an idle thread of GNU OpenMP spins before it sleeps. The default of 300,000 is several
# milliseconds. If cores are shared, each operator then waits that long for a thread that has no core.
SPINS = 3000


def limit_spinning() -> None:
    """OpenMP reads this when torch is imported, so after that it reaches only newly started programs."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
