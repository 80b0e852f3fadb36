"""`ascend-zoo doctor`: checks whether a `vllm serve` command will work, before any weight is read."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ascend_zoo.cli.doctor import host
from ascend_zoo.cli.doctor.report import Report


def examine(
    argv: Sequence[str], hardware: str | None, report: Report, pair: str | None = None, *, times: bool = False
) -> None:
    """Check the host, the launch and the operators. The host is first, as it may fail to import torch."""
    machine = host.assume_hardware(hardware, report) if hardware else host.examine(report)
    if not argv:
        report.note("launch", "model", "Give a model and its flags, to check the launch and the operators.")
        return
    if machine is None:
        report.note("launch", "model", "Not checked on this host as it is. --hardware a2|a3 plans it anyway.")
        return
    host.stay_offline()
    try:
        from ascend_zoo.cli.doctor import disaggregation, exchange, launch, streams
    except Exception as error:
        report.fail("host", "vllm", f"vLLM and the plugin do not import together: {error!r}", host.REINSTALL)
        return
    with launch.examined(argv, machine, report) as plan:
        if plan:
            exchange.examine(plan, report)
            disaggregation.examine(plan, pair, machine, report)
        if plan and machine.is_npu:
            from ascend_zoo.cli.doctor import operators

            operators.examine(plan, report, times=times)
        else:
            reason = "only an NPU can try them" if plan else "the launch must pass first"
            report.note("operators", "operators", f"Not checked, as {reason}.")
            if plan:
                streams.examine(plan, report, None)


def add_command(commands: Any) -> None:
    summary = "check this host, a launch and its operators, before any weight is read"
    parser = commands.add_parser(
        "doctor",
        help=summary,
        description=f"{summary}. The exit status is 0 if the launch should work, and 1 if not.",
        usage="%(prog)s [MODEL] [flags of vllm serve] [--hardware {a2,a3}] [--pair LAUNCH] [--time] [--json] "
        "[--report FILE]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    planned = "plan for a host of 8 A2 or 16 A3 devices, whatever this machine is"
    saved = "write the JSON report there (default: a temporary file, if operators were run)"
    add("--hardware", type=str.lower, choices=host.PLANNED, help=planned)
    add(
        "--time",
        action="store_true",
        help="on an NPU, also find the faster form of each operator that has two",
    )
    add("--pair", metavar="LAUNCH", help="the other side of a disaggregated pair: its command line, quoted")
    add("--json", action="store_true", help="print the report as JSON")
    add("--report", metavar="FILE", type=Path, help=saved)
    parser.set_defaults(run=_run, flags=[])


def _run(options: argparse.Namespace) -> None:
    argv = options.flags[2:] if options.flags[:2] == ["vllm", "serve"] else options.flags
    if options.hardware and not argv:
        raise ValueError("--hardware plans a launch, so give a MODEL too")
    if options.report:
        options.report.open("a").close()  # fail on an unwritable path before the slow checks
    with exclusive_stdout() as output:
        report = Report.begin(argv, None if options.json else output)
        try:
            examine(argv, options.hardware, report, options.pair, times=options.time)
        except KeyboardInterrupt:
            sys.exit(130)
        if path := options.report or (report.operators and temporary_path()):
            path.write_text(report.as_json() + "\n", encoding="utf-8")
            print(f"The report, to attach to a bug, is {path}", file=sys.stderr if options.json else output)
        print(report.as_json() if options.json else report.verdict(bool(argv)), file=output)
    sys.exit(0 if report.passed else 1)


def temporary_path() -> Path:
    descriptor, name = tempfile.mkstemp(".json", "ascend-zoo-doctor-")
    os.close(descriptor)
    return Path(name)


@contextmanager
def exclusive_stdout() -> Iterator[TextIO]:
    """Yields the real stdout for the report, and discards what vLLM and CANN's libraries log to it."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace") as output:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        try:
            yield output
        finally:
            sys.stdout.flush()
            os.dup2(output.fileno(), 1)
