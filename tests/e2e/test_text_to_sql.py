"""The LoRA example, run as its docstring says."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.serving.server import SMOLLM, Server

EXAMPLE = (sys.executable, ROOT / "examples" / "text_to_sql.py")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_trained_adapter_writes_sql_that_the_base_cannot(tmp_path):
    subprocess.run([*EXAMPLE, "train", tmp_path], check=True)
    flags = ("--enable-lora", "--lora-modules", f"sql={tmp_path}", "--max-model-len", "256")
    with Server(SMOLLM, *flags, "--max-num-seqs", "20") as server:
        report = subprocess.check_output([*EXAMPLE, "judge", str(server.client.base_url)], text=True)
    print(report)
    base, adapted = map(int, re.findall(r"right rows for (\d+) of 20", report))
    assert adapted >= 17 and base <= 6
