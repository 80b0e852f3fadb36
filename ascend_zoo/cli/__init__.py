"""The `ascend-zoo` command. Each subcommand imports torch only once its arguments are known to be usable."""

import argparse
from collections.abc import Sequence

from ascend_zoo.cli import doctor, gate, miniature, quantize


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="ascend-zoo", description="Tools for the Ascend model zoo.")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor.add_command(commands)
    gate.add_command(commands)
    miniature.add_command(commands)
    quantize.add_command(commands)
    options, others = parser.parse_known_args(arguments)
    if "flags" in options:  # doctor and gate also take the flags of `vllm serve`
        options.flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        options.run(options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog} {options.command}: error: {error}\n")
