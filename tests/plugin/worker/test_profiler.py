"""Which steps a profiling session records."""

import json

import pytest
import torch

from tests.support.miniatures import miniature
from tests.support.serving.vllm_config import configure


def recorded_steps(folder, prefix=None, bounds=None, **settings):
    from ascend_zoo.plugin.worker.profiler import Profiler

    settings |= {"torch_profiler_use_gzip": False, "torch_profiler_with_stack": False}
    given = json.dumps({"profiler": "torch", "torch_profiler_dir": str(folder), **settings})
    profiler = Profiler(configure(miniature("llama"), "--profiler-config", given), 3, on_npu=False)
    profiler.command(True, prefix, **bounds or {})
    for step in range(1, 9):
        profiler.step()
        with torch.profiler.record_function(f"work {step}"):
            pass
    profiler.command(False, None)
    (trace,) = folder.glob(f"{prefix or 'dp0'}_*rank3.*.json")
    names = (event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    return sorted(int(name[5:]) for name in names if name.startswith("work "))


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"prefix": "mine"}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"bounds": {"delay_iterations": 3, "max_iterations": 2}}, [3, 4]),
        ({"wait_iterations": 1, "warmup_iterations": 1, "active_iterations": 3}, [2, 3, 4]),
    ],
)
def test_a_session_records_the_steps_that_were_asked_for(tmp_path, arguments, steps):
    assert recorded_steps(tmp_path, **arguments) == steps
