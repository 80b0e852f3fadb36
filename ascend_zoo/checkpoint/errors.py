"""The one error for a checkpoint that cannot be loaded, and JSON reading that raises it."""

import json
from pathlib import Path
from typing import Any


class CheckpointError(ValueError):
    """The message names the file or tensor, and the remedy."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); download it again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object; download it again")
    return content
