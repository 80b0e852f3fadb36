"""Runs a gate's stages in order, and reports."""

import argparse
import platform
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ascend_zoo.cli.doctor.report import without_secrets
from ascend_zoo.cli.gate.inputs import Inputs
from ascend_zoo.gates import report
from ascend_zoo.gates.acceptance import check_acceptance
from ascend_zoo.gates.engine.client import Client
from ascend_zoo.gates.engine.protocol import EngineFailure
from ascend_zoo.gates.engine.server import serving
from ascend_zoo.gates.parity.stage import ParityStage
from ascend_zoo.gates.reference.expected import Expected
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.tasks.stage import TaskStage
from ascend_zoo.hub import locate

PACKAGES = ("ascend-zoo", "vllm", "torch", "torch-npu", "transformers", "lm-eval")
# lm-eval's own defaults
TASK_SEEDS = {"random": 0, "numpy": 1234, "torch": 1234, "fewshot": 1234, "request": 1234}


def say(message: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {message}", file=sys.stderr, flush=True)


def run_gate(options: argparse.Namespace, inputs: Inputs) -> list[Check]:
    """The checks made so far are reported, even if a later stage cannot run."""
    started, checks, stop = datetime.now(UTC), [], None
    with ExitStack() as stack:
        client = Client(options.url, inputs.api_key, inputs.settings) if options.url else None
        parity, tasks = prepare(options, inputs)
        if client is None:
            log = Path(tempfile.mkdtemp(prefix="ascend-zoo-gate-"), "server.log")
            say(f"starting the server; its log is {log}")
            client = Client(stack.enter_context(serving(options.model, inputs.flags, log)), inputs.api_key)
        stack.callback(client.http.close)
        facts = describe(options, inputs, client)
        try:
            facts |= {"device": client.traits.device, "engine": asdict(client.traits)}
            for check in stages(client, parity, tasks, inputs):
                checks.append(check)
        except EngineFailure as error:
            checks.append(Check("engine", "answers every request", "failed", note=str(error)))
        except (Exception, KeyboardInterrupt) as error:
            stop = error
            checks.append(Check("engine", "the rest", "not checked", note=f"stopped by {error!r}"))
    print(report.table(checks))
    if options.output:
        content = {"format": report.FORMAT, "verdict": report.verdict(checks), "started": started} | facts
        content |= {"reference": parity.origin.model_dump(exclude={"config"}), "scheme": parity.scheme}
        content |= {"seeds": {"parity": parity.origin.seed, "retrieval": options.seed, "lm-eval": TASK_SEEDS}}
        content |= {"seconds": int((datetime.now(UTC) - started).total_seconds()), "checks": checks}
        encoded = to_json(content, indent=2, inf_nan_mode="strings", fallback=str)
        write_atomically(options.output, encoded + b"\n")
    if isinstance(stop, KeyboardInterrupt):
        raise stop
    if stop and report.verdict(checks) != "failed":  # a failed check takes precedence, with exit status 1
        if not isinstance(stop, ValueError | OSError):
            traceback.print_exception(stop)
        raise ValueError(f"The gate could not finish: {stop}")
    return checks


def prepare(options: argparse.Namespace, inputs: Inputs) -> tuple[ParityStage, TaskStage | None]:
    def keep(expected: Expected) -> None:
        if options.save_reference:
            write_atomically(options.save_reference, expected.to_bytes())
            say(f"saved the reference; reuse it with --reference {options.save_reference}")

    reference: Path | Expected
    if options.reference is None:
        reference = locate(options.model, **inputs.hub)
    elif Path(options.reference).is_file():
        reference = Expected.load(Path(options.reference))
    else:
        reference = locate(options.reference)
    parity = ParityStage(inputs.gate, inputs.folder, reference, options.seed, keep, say)
    if options.parity_only:
        return parity, None
    data, limit, seed = options.data, options.limit, options.seed
    tasks = TaskStage(inputs.gate, inputs.checkpoint, parity.scheme, inputs.tokenizer, data, limit, seed, say)
    return parity, tasks


def stages(client: Client, parity: ParityStage, tasks: TaskStage | None, inputs: Inputs) -> Iterator[Check]:
    checks = parity.run(client)
    yield from checks
    say(f"parity: {report.verdict(checks)}")
    if tasks:
        yield from tasks.run(client)
        yield from check_acceptance(client, inputs.checkpoint)


def describe(options: argparse.Namespace, inputs: Inputs, client: Client) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "server's vllm": client.version}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    chosen = ("parity_only", "reference", "data", "limit", "name", "strict")
    settings = {key: getattr(options, key) for key in chosen} | {"flags": without_secrets(inputs.flags)}
    settings["url"] = options.url and re.sub(r"//[^/]*@", "//", options.url)
    settings |= {"gate_file": inputs.gate_file, "gate": inputs.gate.model_dump(exclude={"checkpoints"})}
    return {"model": options.model, "served_as": client.model, "versions": versions, "settings": settings}


def write_atomically(file: Path, content: bytes) -> None:
    if file.exists() and not file.is_file():  # such as /dev/stdout
        file.write_bytes(content)
        return
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=file.parent) as scratch:
        Path(scratch, file.name).write_bytes(content)
        Path(scratch, file.name).replace(file)
