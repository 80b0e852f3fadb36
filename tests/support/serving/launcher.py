"""Runs the `vllm` command in a fork of a process that has already imported it, which is most of a start."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.support.paths import ROOT, VIRTUAL_NPU


def command_for(device, program, *options):
    """How to run one of the environment's programs on a device. `options` are the virtual NPU's."""
    path = Path(sys.executable).with_name(program)
    return [VIRTUAL_NPU, *options, path] if device == "npu" else [path]


class Launcher:
    def __init__(self, device, *options):
        self.trace = tempfile.NamedTemporaryFile(prefix="trace-")  # noqa: SIM115
        command = [*command_for(device, "python", "--trace", self.trace.name, *options), "-m", __name__]
        env = os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, env=env, text=True
        )
        atexit.register(self.process.communicate)

    def start(self, arguments, env, log):
        """The id of a new process, which leads a session of its own."""
        print(json.dumps([arguments, env, str(log)]), file=self.process.stdin, flush=True)
        return int(next(line for line in self.process.stdout if line.startswith("started ")).split()[1])


launcher = cache(Launcher)


def keep_status(child, log):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(FileNotFoundError):  # the test is over
        Path(log).with_name("status").write_text(str(status))


def serve_forks():
    import vllm.entrypoints.cli.benchmark.main
    import vllm.entrypoints.cli.serve
    import vllm.v1.engine.core
    import vllm.v1.executor.multiproc_executor  # noqa: F401
    from vllm.entrypoints.cli.main import main
    from vllm.utils import system_utils

    import ascend_zoo.plugin.worker.worker  # noqa: F401
    from tests.support.serving.vllm_config import parser

    # Merely asking for CUDA makes vLLM start each engine and worker afresh. Nothing here uses CUDA.
    system_utils.cuda_is_in_bad_fork = lambda: False
    parser()  # vLLM caches what it learns of its own flags
    for line in sys.stdin:
        arguments, env, log = json.loads(line)
        if child := os.fork():
            threading.Thread(target=keep_status, args=(child, log), daemon=True).start()
            print("started", child, flush=True)
            continue
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        os.environ.update(env)
        sys.argv = ["vllm", *arguments]
        sys.exit(main())


if __name__ == "__main__":
    serve_forks()
