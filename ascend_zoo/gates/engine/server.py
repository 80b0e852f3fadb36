"""Starts `vllm serve` for a gate, on loopback, and ends all of its processes afterwards."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

EXTENSION = "ascend_zoo.plugin.worker.inspection.Inspection"


@contextmanager
def serving(model: str, flags: Sequence[str], log: Path) -> Iterator[str]:
    """Yields the URL. Our --host comes last and wins, so the user's flags cannot expose /collective_rpc."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own = ["--host", "127.0.0.1", "--port", str(port), "--worker-extension-cls", EXTENSION]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags, *own]
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # for /collective_rpc
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        while not is_healthy(url):
            if process.poll() is not None:
                raise OSError(f"The server did not start. Its log is {log}:\n{first_errors(log)}")
            time.sleep(0.5)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success  # plain HTTP needs no CA
    return False


def first_errors(log: Path) -> str:
    """The log's first errors. They give the cause, whereas the last only says that a worker died."""
    lines = log.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "Error: " in line or "error: " in line]
    return "\n".join(line[:600] for line in errors[:2] or lines[-10:])
