"""msmodelslim's own Python environment, built once in the user's cache."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "ascend-zoo"


def requirements() -> list[str]:
    """Arguments of `uv pip install`. Pinning the installed torch lets uv reuse its cached files."""
    project = metadata.distribution("ascend-zoo").read_text("extra_metadata/pyproject.toml")
    if project is None:
        raise OSError("This installation of ascend-zoo lacks its pyproject.toml: install it again")
    release, _, build = metadata.version("torch").partition("+")
    torch = [f"torch=={release}", *(["--torch-backend", build] if build else [])]
    return [*tomllib.loads(project)["tool"]["ascend-zoo"]["modelslim"], *torch]


def ensure_environment() -> Path:
    """The environment's interpreter. An interrupted installation has no stamp file, and is done again."""
    wanted = requirements()
    key = hashlib.sha256(repr((wanted, sys.base_prefix, sys.version)).encode()).hexdigest()[:12]
    folder = cache_folder() / f"modelslim-{key}"
    python, stamp = folder / "bin" / "python", folder / "complete"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not stamp.exists():
            print(f"Installing msmodelslim in {folder}, once", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--quiet", "--python", sys.executable, folder)
            uv("pip", "install", "--no-compile-bytecode", "--python", python, *wanted)
            stamp.touch()
    return python


def uv(*arguments: str | Path) -> None:
    # From the cache folder, so that the settings of a project in the working folder do not apply.
    if subprocess.run([find_uv_bin(), *arguments], cwd=cache_folder()).returncode:
        raise OSError(
            "uv could not install msmodelslim, for the reason above. "
            "If packages come from a mirror, set UV_DEFAULT_INDEX to its address and run this again."
        )
