"""Other vLLMs, in a cache folder: the source alone for the contract, and an environment to serve in."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tools.vllm_upstream import ROOT, ToolError

TEST_TOOLS = ("pytest", "pytest-timeout", "httpx", "peft", "scipy")
VERSION = re.compile(r"\d+\.\d+[\w.]*")


def uv(*arguments: str | Path) -> None:
    found = shutil.which("uv") or shutil.which(ROOT / ".venv/bin/uv")
    if not found:
        raise ToolError("uv is missing; run 'make setup' first")
    done = subprocess.run([found, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(f"uv {arguments[0]} failed: {done.stderr.strip()}")


def supported_releases() -> list[str]:
    line = re.search(r"^TESTED = .*", (ROOT / "ascend_zoo/plugin/releases.py").read_text(), re.M)
    return VERSION.findall(line[0])


def release_source(version: str, cache: Path) -> Path:
    """The wheel's files. They appear whole or not at all."""
    folder = cache / "sources" / version
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "source")
            options = "--python", sys.executable, "--no-deps", "--target", partial
            uv("pip", "install", *options, f"vllm=={version}")
            partial.rename(folder)
    return folder


def environment(folder: Path, requirements: list[str]) -> Path:
    """Its python. Our own dependencies go in without their ranges, so that vLLM's pins decide."""
    python = folder / "bin" / "python"
    if not python.exists():
        uv("venv", "--clear", "--python", sys.executable, folder)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ours = {re.match(r"[\w-]+", requirement)[0] for requirement in declared} - {"vllm"}
    uv("pip", "install", "--python", python, *requirements, *sorted(ours), *TEST_TOOLS)
    uv("pip", "install", "--python", python, "--no-deps", "--editable", ROOT)
    return python


def release_environment(version: str, cache: Path) -> Path:
    return environment(cache / "environments" / version, [f"vllm=={version}"])


def checkout_environment(checkout: Path, cache: Path) -> Path:
    """One serves all checkouts, which go on PYTHONPATH unbuilt: we load none of vLLM's extensions."""
    common, cuda = (checkout / "requirements" / name for name in ("common.txt", "cuda.txt"))
    if not (common.is_file() and cuda.is_file()):
        raise ToolError(f"{checkout} lacks requirements/common.txt or cuda.txt; --quick needs neither")
    pins = re.findall(r"^(?:torch|torchvision|torchaudio|numba) *==[^#\n]+", cuda.read_text(), re.M)
    folder = cache / "environments" / "checkout"
    python = environment(folder, ["--requirements", str(common), *map(str.strip, pins)])
    # The `vllm` command asks for its distribution's version.
    metadata = next(folder.glob("lib/*/site-packages")) / "vllm-0+checkout.dist-info" / "METADATA"
    metadata.parent.mkdir(exist_ok=True)
    metadata.write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0+checkout\n")
    return python
