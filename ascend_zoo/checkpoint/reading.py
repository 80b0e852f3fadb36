"""Reads a file, unless it is too large or is what a failed download leaves."""

import json
from pathlib import Path
from typing import Any

from ascend_zoo.checkpoint.errors import CheckpointError

# Of a JSON file or a safetensors header. The largest published ones hold about 20 MiB.
MOST_BYTES = 64 << 20


def first_bytes(path: Path) -> bytes:
    """The start of a file, once it is known not to be what a failed download leaves in a file's place."""
    if path.is_symlink() and not path.exists():
        raise CheckpointError(
            f"{path} is a link to {path.readlink()}, which is missing; "
            "mount or copy the whole hub cache with its blobs, or copy the folder with `cp -rL`"
        )
    if not path.is_file():
        raise CheckpointError(f"{path} is missing or is no file; download it again")
    if path.with_name(f"{path.name}.aria2").exists():  # it has its full size from the start
        raise CheckpointError(f"aria2 has not finished {path}; resume the download")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise CheckpointError(f"cannot read {path} ({error.strerror}); check its permissions") from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` in its folder")
    return start


def require_size(what: str, size: int) -> None:
    if size > MOST_BYTES:
        raise CheckpointError(
            f"{what} claims {size:,} bytes, and the limit is {MOST_BYTES >> 20} MiB; download it again"
        )


def read_json(path: Path) -> dict[str, Any]:
    first_bytes(path)
    require_size(str(path), path.stat().st_size)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); mend it or download it again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object; download it again")
    return content
