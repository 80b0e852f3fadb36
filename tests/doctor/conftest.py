import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from ascend_zoo.cli import doctor
from ascend_zoo.cli.doctor.report import Report
from tests.support.paths import ROOT, VIRTUAL_NPU


@pytest.fixture
def plan():
    """doctor's JSON report with --hardware, from this process, whose environment it leaves as it was."""
    import huggingface_hub.constants  # noqa: F401  # it would remember doctor's offline mode
    from vllm.platforms import current_platform

    assert current_platform.is_out_of_tree()  # settled before the plugin's modules are imported

    def report_of(model, *flags, hardware="a3", env=None):
        words = [str(model), *map(str, flags)]
        with (
            patch.dict(os.environ, env or {}),
            patch("socket.socket.connect", side_effect=OSError) as connect,
            patch("socket.getaddrinfo", side_effect=OSError) as look_up,
        ):
            report = Report.begin(words, None)
            doctor.examine(words, hardware, report)
        sys.modules.pop("torch_npu", None)
        assert not connect.called and not look_up.called
        return json.loads(report.as_json())

    return report_of


@pytest.fixture(scope="module")
def on_npu():
    """Calls a function of on_npu.py, on a virtual A3."""
    command = [
        VIRTUAL_NPU,
        "--soc",
        "a3",
        "--devices",
        "2",
        "--memory",
        "4",
        "python",
        "-m",
        "tests.doctor.on_npu",
    ]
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
