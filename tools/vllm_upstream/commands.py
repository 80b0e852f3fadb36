"""Check ascend-zoo against other releases and commits of vLLM.

The exit status is 0 if vLLM passes, 1 if something broke, and 2 if the check could not be made.
"""

import argparse
import sys
from pathlib import Path

from tools.vllm_upstream import ROOT, ToolError
from tools.vllm_upstream.check import SERVED, Options, judge
from tools.vllm_upstream.contract import RECORD, Record
from tools.vllm_upstream.environments import VERSION, release_source, supported_releases
from tools.vllm_upstream.walk import Walk, bisect_step


def absolute(path: str) -> Path:
    return Path(path).resolve()


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def parser() -> argparse.ArgumentParser:
    cached = argparse.ArgumentParser(add_help=False)
    cached.add_argument(
        "--cache", type=absolute, default=ROOT / ".cache/upstream", help="for environments and logs"
    )
    judged = argparse.ArgumentParser(add_help=False, parents=[cached])
    how = judged.add_mutually_exclusive_group()
    how.add_argument("--quick", action="store_true", help="the contract alone, which needs no environment")
    how.add_argument("--tests", default=SERVED, metavar="ARGS", help="for pytest (default: %(default)s)")
    how.add_argument("--run", metavar="COMMAND", help="judge by this shell command alone, run in vLLM's tree")
    judged.add_argument("--retries", type=count, default=2, help="of a failed run (default: %(default)s)")

    top = argparse.ArgumentParser(prog="tools/upstream", description=__doc__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("check", parents=[judged], help="judge one release or checkout")
    command.add_argument("vllm", metavar="VERSION|CHECKOUT")
    command.set_defaults(command=check)
    command = commands.add_parser("walk", parents=[judged], help="find the first commit that breaks")
    command.add_argument("checkout", type=absolute, metavar="CHECKOUT")
    command.add_argument("span", metavar="GOOD..TARGET")
    command.add_argument(
        "--step", type=count, default=16, help="commits between checks (default: %(default)s)"
    )
    command.add_argument("--summary", type=absolute, metavar="FILE", help="default: walk.md in the cache")
    command.set_defaults(command=walk)
    command = commands.add_parser(
        "record", parents=[cached], help="rewrite the contract from the tested releases"
    )
    command.set_defaults(command=record)
    command = commands.add_parser("bisect-step")
    command.add_argument("ledger", type=Path)
    command.set_defaults(command=lambda given: bisect_step(given.ledger))
    return top


def options(given: argparse.Namespace) -> Options:
    return Options(str(given.cache), given.quick, given.tests, given.run, given.retries)


def check(given: argparse.Namespace) -> int:
    version = given.vllm.removeprefix("v")
    if Path(given.vllm).is_dir():
        verdict = judge(absolute(given.vllm), options(given))
    elif VERSION.fullmatch(version):
        version = version.removesuffix(".0") if version.count(".") == 2 else version
        verdict = judge(release_source(version, given.cache), options(given), version)
    else:
        raise ToolError(f"{given.vllm} is neither a folder nor a version such as {supported_releases()[-1]}")
    print(f"# vLLM {given.vllm}: {verdict.outcome}\n{verdict.details()}", end="")
    return 0 if verdict.good else 1


def walk(given: argparse.Namespace) -> int:
    summary = given.summary or given.cache / "walk.md"
    walked = Walk(given.checkout, given.span, options(given))
    summary.parent.mkdir(parents=True, exist_ok=True)
    walked.run(max(given.step, 1))
    summary.write_text(text := walked.summary())
    print(text, end="")
    good, bad = walked.bracket()
    return 1 if bad else 0 if good == walked.commits[-1] else 2


def record(given: argparse.Namespace) -> int:
    Record.of({version: release_source(version, given.cache) for version in supported_releases()}).write()
    print(f"Wrote {RECORD}. Its diff shows what changed.")
    return 0


def main(arguments: list[str] | None = None) -> int:
    given = parser().parse_args(arguments)
    try:
        return given.command(given)
    except (ToolError, OSError) as error:
        print(f"tools/upstream: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ntools/upstream: interrupted. The same walk resumes where it stopped", file=sys.stderr)
        return 130
