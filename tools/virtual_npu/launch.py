"""Run a command, and its child processes, on the real torch-npu wheel over a stub driver."""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = ROOT / ".cache" / "virtual-npu"
SOCS = {"a2": "Ascend910B2", "a3": "Ascend910_9391"}
CANN_VERSION = "9.2.1"  # torch_npu picks code paths by it
# The wheel links or dlopens these. Each is an empty shell over the one stub library.
LIBRARIES = (
    "ascendcl acl_op_compiler acl_tdt_channel ge_runner graph hccl hcomm opapi nnopbase runtime msprofiler"
)
CANN_NAME = re.compile(r"(acl|Hccl|Msprof|rt[A-Z])\w+|_ZNK?2ge\w+")
KERNEL_NAME = re.compile(r"aclnn(?!Calculate|Reselect|\w+GetMaxWorkspaceSize)\w+")


def cached(name: str, recipe: str, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, made once for each recipe. It appears whole or not at all."""
    folder = CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"virtual-npu: preparing {folder}", file=sys.stderr)
            for leftover in CACHE.glob("partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            # A killed run may have left its compiler running, so the name is never reused.
            partial = CACHE / f"partial-{os.getpid()}"
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def run(*command: str | Path) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}virtual-npu: {command[0]} failed; mend the above and run again")
    return result.stdout


def install_wheel(requirements: list[str], out: Path) -> None:
    uv = shutil.which("uv") or shutil.which(ROOT / ".cache/uv/bin/uv")
    if not uv:
        sys.exit("virtual-npu: uv is missing; run 'make setup' first")
    options = ["--no-deps", "--compile-bytecode", "--python", sys.executable, "--target", out]
    run(uv, "pip", "install", *options, *requirements)


def build_cann(wheel: Path, out: Path) -> None:
    """Compile driver.c, plus a function that only succeeds for every other name that the wheel wants."""
    if not (shutil.which("gcc") and shutil.which("nm") and shutil.which("strings")):
        sys.exit("virtual-npu: building the stub driver needs gcc and binutils; install them and run again")
    driver = (HERE / "driver.c").read_text()
    names = set()
    for name in ("libtorch_npu.so", "libtensorpipe.so"):
        binary = wheel / "torch_npu" / "lib" / name
        names.update(run("nm", "-D", "-u", binary).split())
        names.update(re.findall(r"\b(?:acl|Hccl)\w+", run("strings", binary)))
    names = set(filter(CANN_NAME.fullmatch, names)) - set(re.findall(r"^\w[\w *]*?(\w+)\(", driver, re.M))
    others = {name for name in names if not KERNEL_NAME.fullmatch(name)}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in names - others}
    source = [f'#define CANN_VERSION "{CANN_VERSION}"', driver]
    source += [f"KERNEL({name})" for name in sorted(kernels)]
    source += [f"int {name}() {{ return 0; }}" for name in sorted(others)]
    (out / "cann.c").write_text("\n".join(source))

    lib = out / "lib64"
    lib.mkdir()
    gcc = ["gcc", "-shared", "-fPIC", "-o"]
    run(*gcc, lib / "libvirtualnpu.so", out / "cann.c")
    for name in LIBRARIES.split():
        run(*gcc, lib / f"lib{name}.so", "-Wl,--no-as-needed,-rpath,$ORIGIN", f"-L{lib}", "-lvirtualnpu")
    for part in ("opp", "runtime", "compiler"):
        (out / part).mkdir()
        (out / part / "version.info").write_text(f"Version={CANN_VERSION}\n")


def prepare() -> tuple[Path, Path]:
    """The folders of the wheel and of the stub CANN."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [each for each in project["optional-dependencies"]["npu"] if each.startswith("torch-npu")]
    recipe = f"{requirements} {sys.implementation.cache_tag}"
    wheel = cached("wheel", recipe, lambda out: install_wheel(requirements, out))
    recipe += (HERE / "driver.c").read_text() + Path(__file__).read_text()
    return wheel, cached("cann", recipe, lambda out: build_cann(wheel, out))


def parse() -> argparse.Namespace:
    usage = "%(prog)s [--trace FILE] [--memory GIB] [--devices N] [--soc {a2,a3}] COMMAND..."
    parser = argparse.ArgumentParser("virtual-npu", usage, __doc__, allow_abbrev=False)
    parser.add_argument("--trace", type=Path, metavar="FILE", help="append one line an event to FILE")
    parser.add_argument("--memory", type=float, default=2, metavar="GIB", help="of each device (default 2)")
    parser.add_argument("--devices", type=int, default=8, metavar="N", help="how many (default 8)")
    parser.add_argument("--soc", choices=SOCS, default="a2", help="the chip to report (default a2)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")
    args = parser.parse_args()
    if args.command[:1] == ["--"]:
        del args.command[0]
    if not args.command:
        parser.error("give a command to run, such as: vllm serve MODEL")
    if not 0 < args.memory <= 1024:
        parser.error("--memory must be above 0 and at most 1024")
    if not 1 <= args.devices <= 16:
        parser.error("--devices must be from 1 to 16")
    if args.trace:
        try:
            args.trace.open("a").close()
        except OSError as error:
            parser.error(f"cannot write the trace to {args.trace}: {error.strerror}")
    return args


def prepend(variable: str, *folders: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def main() -> None:
    args = parse()
    wheel, cann = prepare()
    prepend("PATH", ROOT / ".venv" / "bin")
    prepend("PYTHONPATH", HERE / "hook", HERE.parent, wheel)
    prepend("LD_LIBRARY_PATH", cann / "lib64")
    os.environ.update(
        ASCEND_HOME_PATH=str(cann),
        ASCEND_OPP_PATH=str(cann / "opp"),
        VIRTUAL_NPU_BYTES=str(int(args.memory * 2**30)),
        VIRTUAL_NPU_DEVICES=str(args.devices),
        VIRTUAL_NPU_SOC=SOCS[args.soc],
        VIRTUAL_NPU_TRACE=str(args.trace.absolute()) if args.trace else "",
    )
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(args.command[0], args.command)
    except OSError as error:
        print(f"virtual-npu: cannot run {args.command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main()
