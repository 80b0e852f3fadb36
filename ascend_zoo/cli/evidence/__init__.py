"""`ascend-zoo evidence`: runs doctor, a gate and a short benchmark, and writes one file to publish."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ascend_zoo.cli.evidence.steps import collect
from ascend_zoo.cli.signals import interrupt_on_termination


def add_command(commands: Any) -> None:
    summary = "check the operators, gate and benchmark a launch, and write one file to send to this project"
    parser = commands.add_parser(
        "evidence",
        help=summary,
        description=f"{summary}. Without a MODEL it uses a miniature of DeepSeek V3.2. It uploads nothing.",
        usage="%(prog)s [MODEL] [flags of vllm serve] [--output FILE] [--reference FILE]",
        epilog="Exit status: 0 if every step passed, 1 if one did not, 2 for unusable input.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    new_file = "a new file (default: evidence.json)"
    add("--output", metavar="FILE", type=Path, default=Path("evidence.json"), help=new_file)
    add(
        "--reference", metavar="FILE", type=Path, help="from `gate --save-reference`, to save the gate's time"
    )
    parser.set_defaults(run=_run, flags=[])


def _run(options: argparse.Namespace) -> None:
    output, reference = options.output, options.reference
    if output.exists():
        raise ValueError(f"{output} exists: remove it, or choose another name with --output")
    if not output.parent.is_dir():
        raise ValueError(f"--output {output}: give a file in a folder that exists")
    if reference and not reference.is_file():
        raise ValueError(f"--reference {reference}: give a file that `gate --save-reference` wrote")
    interrupt_on_termination()
    try:
        passed = collect(options.flags, output, reference)
    except KeyboardInterrupt:
        print(f"\nInterrupted. {output} keeps the steps that had finished, if any.", file=sys.stderr)
        sys.exit(130)
    outcome = "Every step passed" if passed else "A step did not pass, which is just as useful to us"
    print(f"{outcome}. Please read {output}, and attach it to an issue.")
    sys.exit(0 if passed else 1)
