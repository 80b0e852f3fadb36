"""`ascend-zoo gate`: checks a served model's parity with transformers, task scores and draft acceptance."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ascend_zoo.cli.gate.inputs import read_inputs
from ascend_zoo.cli.signals import interrupt_on_termination


def add_command(commands: Any) -> None:
    summary = "check a model's accuracy, as `vllm serve` runs it with the given flags"
    parser = commands.add_parser(
        "gate",
        help=summary,
        description=summary,
        usage="%(prog)s MODEL [options] [vllm serve flags]",
        epilog="Exit status: 0 for a pass, 1 for a fail, 2 for unusable input.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint: a folder or a hub name")
    add("--url", help="test this running server, and start none")
    add("--api-key", metavar="KEY", nargs="+", help="that server's key (default: $VLLM_API_KEY)")
    add("--parity-only", action="store_true", help="stop after parity, which needs no tokenizer")
    add("--reference", metavar="PATH", help="another checkpoint, or a saved reference (default: MODEL)")
    add("--save-reference", metavar="FILE", type=Path, help="keep the reference's results in a new file")
    add("--data", metavar="FOLDER", type=Path, help="the data sets, as TASK_SPLIT.jsonl (default: the hub's)")
    add("--limit", metavar="N", type=_count, help="score only the first N items of each task")
    add("--as", metavar="NAME", dest="name", help="the checkpoint in gate.yaml that MODEL is a copy of")
    add("--gate", metavar="FILE", type=Path, help="a gate.yaml in place of the family's")
    add("--seed", metavar="N", type=int, default=0, help="picks the gate's prompts (default: 0)")
    negatable = argparse.BooleanOptionalAction
    add("--strict", action=negatable, default=True, help="fail if anything is not checked")
    add("--output", metavar="FILE", type=Path, help="write a JSON report")
    parser.set_defaults(run=_run, flags=[], own_flags=list(parser._option_string_actions))


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _run(options: argparse.Namespace) -> None:
    interrupt_on_termination()
    try:
        inputs = read_inputs(options)
        from ascend_zoo.cli.gate.run import run_gate  # imports torch and transformers, which take seconds

        checks = run_gate(options, inputs)
    except KeyboardInterrupt:
        print("\nInterrupted", file=sys.stderr)
        sys.exit(130)
    if any(check.status == "failed" for check in checks):
        sys.exit(1)
    # A task that is "not checked" only because --limit left it too few items does not fail --strict.
    asked = [check for check in checks if not (options.limit and check.stage == "tasks" and check.count)]
    if options.strict and any(check.status == "not checked" for check in asked):
        print("Some checks could not run. To accept that, add --no-strict.", file=sys.stderr)
        sys.exit(1)
