"""A pool of rank processes, forked after one import and shared by many checks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait

import torch.distributed as dist

from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.device import Device, Npu
from tests.support.paths import ROOT, VIRTUAL_NPU


class Ranks:
    """`module` holds the functions to run. `virtual` lists options for tools/virtual-npu, to run there."""

    def __init__(self, size, module, virtual=None):
        self.size, self.module, self.virtual, self.leader = size, module, virtual, None

    def start(self):
        self.pipes, theirs = zip(*(Pipe() for _ in range(self.size)), strict=True)
        descriptors = [pipe.fileno() for pipe in theirs]
        python = [sys.executable] if self.virtual is None else [VIRTUAL_NPU, *self.virtual, "python"]
        command = [*python, "-m", __name__, self.module.__name__, *map(str, descriptors)]
        self.leader = subprocess.Popen(command, cwd=ROOT, pass_fds=descriptors, start_new_session=True)
        for pipe in theirs:
            pipe.close()

    def stop(self):
        if self.leader:
            os.killpg(self.leader.pid, signal.SIGKILL)
            self.leader.wait()
            self.leader = None

    def run(self, layout, function, *args, seconds=240, **kwargs):
        """Each rank's `function(mesh, device, *args, **kwargs)`. A fault or a hang restarts the pool."""
        if not self.leader:
            self.start()
        assert layout.ranks <= self.size
        pipes, results, deadline = self.pipes[: layout.ranks], {}, time.monotonic() + seconds
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for pipe in pipes:
                    send(pipe, (layout, f"file://{scratch}/store", function, args, kwargs))
                while waiting := [pipe for pipe in pipes if pipe not in results]:
                    ready = wait(waiting, deadline - time.monotonic())
                    assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                    fault, results[ready[0]] = ready[0].recv()
                    assert not fault, f"rank {pipes.index(ready[0])} failed:\n{fault}"
            except BaseException:
                self.stop()
                raise
        return [results[pipe] for pipe in pipes]


def send(pipe, message):
    pipe.send_bytes(pickle.dumps(message))  # the pipe's own pickler would share tensors' memory


def serve(rank, pipe):
    virtual = "VIRTUAL_NPU_SOC" in os.environ
    while True:
        try:
            layout, store, function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=layout.ranks)
            device = Npu(rank) if virtual else Device()
            mesh = Mesh.of(layout, rank, "hccl" if virtual else "gloo")
            reply = None, function(mesh, device, *args, **kwargs)
            dist.barrier()
            dist.destroy_process_group()
        except Exception:
            reply = traceback.format_exc(), None
        send(pipe, reply)


def main(module, *descriptors):
    import_module(module)
    pipes = [Connection(int(descriptor)) for descriptor in descriptors]
    for rank, pipe in enumerate(pipes):
        if os.fork() == 0:
            for other in pipes[rank + 1 :]:
                other.close()
            serve(rank, pipe)
            os._exit(0)
        pipe.close()
    for _ in pipes:
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
