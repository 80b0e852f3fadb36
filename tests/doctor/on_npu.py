"""Runs under tools/virtual-npu, and answers each line of input, so that many checks share one import."""

import json
import os
import sys
from contextlib import ExitStack
from unittest.mock import patch

from ascend_zoo.cli import doctor
from ascend_zoo.cli.doctor import host
from ascend_zoo.cli.doctor.report import Report


def stale_graph():
    """A replay that keeps the key lengths of its capture."""
    from ascend_zoo.runtime.device import NpuGraph

    replay = NpuGraph.replay
    return patch.object(NpuGraph, "replay", lambda self, lists: replay(self, [[1] * len(x) for x in lists]))


def mute_all_reduce():
    return patch("torch.distributed.all_reduce")


def replaced(operator, function):
    from virtual_npu import twins

    broken = twins.broken
    return patch.object(
        twins, "broken", lambda name, twin: function if name == operator else broken(name, twin)
    )


def dropped_writes():
    """A cache write that returns without having written."""
    return replaced("npu_scatter_pa_kv_cache", lambda *args, **kwargs: None)


def hanging_swiglu():
    import time

    from ascend_zoo.cli.doctor import operators

    faults = ExitStack()
    faults.enter_context(replaced("npu_swiglu", lambda *args, **kwargs: time.sleep(3600)))
    faults.enter_context(patch.object(operators, "SILENT_SECONDS", 20))
    return faults


def examine(words, broken="", fault=None):
    with ExitStack() as faults, patch.dict(os.environ, VIRTUAL_NPU_BROKEN=broken):
        if fault:
            faults.enter_context(globals()[fault]())
        report = Report.begin(words, None)
        doctor.examine(words, None, report)
    return json.loads(report.as_json())


def measure(words):
    """The real thing, in a fork: load the checkpoint, and run the steps that start-up measures."""
    import torch

    from ascend_zoo.parallel import Mesh
    from ascend_zoo.plugin import command, models
    from ascend_zoo.plugin.options import runtime_options
    from ascend_zoo.runtime.device import Npu, npu
    from ascend_zoo.runtime.memory import largest_step
    from ascend_zoo.runtime.runner import Runner

    def taken(function):
        before = npu().memory_stats()["requested_bytes.all.current"]
        npu().reset_peak_memory_stats()
        result = function()
        now = npu().memory_stats()
        return result, *(now[f"requested_bytes.all.{when}"] - before for when in ("current", "peak"))

    device, config = Npu(), command.configure(command.parse(words))
    options = runtime_options(config)
    torch.empty(1, device="npu")
    with torch.inference_mode():
        loaded, weights, _ = taken(lambda: models.load(config, options, Mesh(), device, 1 << 40))
        runner, tables, _ = taken(lambda: Runner(loaded.target, loaded.proposer, options, device))
        _, spare, _ = taken(lambda: runner.caches.allocate(10, runner.spare_slots, device.torch))
        _, hundred, _ = taken(lambda: runner.caches.allocate(110, runner.spare_slots, device.torch))
        runner.caches.allocate(110, options.max_tokens, device.torch)
        _, _, activations = taken(lambda: largest_step(runner))
        _, _, graphs = taken(runner.graphs.capture)
    return {
        "weights": weights,
        "buffers": tables + spare - hundred // 10,
        "activations": activations,
        "graphs": graphs,
        "bytes_a_token": hundred / 100 / runner.caches.block_size,
    }


def start_up(words, env):
    """What the worker would offer vLLM for the cache, if it may use the whole device."""
    from ascend_zoo.parallel import Mesh
    from ascend_zoo.plugin import command, models
    from ascend_zoo.plugin.options import runtime_options
    from ascend_zoo.runtime.device import Npu, npu
    from ascend_zoo.runtime.memory import measured_cache_bytes
    from ascend_zoo.runtime.runner import Runner

    os.environ.update(env)
    device, config = Npu(), command.configure(command.parse(words))
    options, budget = runtime_options(config), device.free_bytes()
    loaded = models.load(config, options, Mesh(), device, budget)
    runner = Runner(loaded.target, loaded.proposer, options, device)
    expandable = all(segment["is_expandable"] for segment in npu().memory_snapshot())
    cache = measured_cache_bytes(runner, device, budget, budget)
    return {"budget": budget, "cache": cache, "expandable": expandable}


def main():
    probed = host.run_probe("npu")
    with doctor.own_output() as output, patch.object(host, "run_probe", lambda device: probed):
        host.stay_offline()
        from ascend_zoo.cli.doctor import launch, operators  # noqa: F401
        from ascend_zoo.plugin import command, conversation  # noqa: F401

        command.parser()
        for line in sys.stdin:
            function, arguments = json.loads(line)
            if child := os.fork():
                if os.waitpid(child, 0)[1]:
                    print("null", file=output)
                continue
            try:
                print(json.dumps(globals()[function](**arguments)), file=output, flush=True)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            os._exit(0)


if __name__ == "__main__":
    main()
