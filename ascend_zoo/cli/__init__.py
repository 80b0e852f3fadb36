"""The `ascend-zoo` command. Each subcommand imports torch only once its arguments are known to be usable."""

import argparse
from collections.abc import Sequence

from ascend_zoo.cli import doctor, evidence, gate, miniature, quantize
from ascend_zoo.cli.threads import limit_spinning


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ascend-zoo", description="Tools for the Ascend model zoo.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (doctor, gate, quantize, miniature, evidence):
        module.add_command(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    limit_spinning()
    parser = make_parser()
    options, others = parser.parse_known_args(arguments)
    if "flags" in options:  # doctor, gate and evidence also take the flags of `vllm serve`
        options.flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        options.run(options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog} {options.command}: error: {error}\n")
