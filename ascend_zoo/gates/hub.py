"""Finds a checkpoint's folder, and reads its config.json."""

import json
from pathlib import Path
from typing import Any

from ascend_zoo.hub import folder_of


def locate(name: str | Path, *, weights: bool = True, **options: str | None) -> Path:
    """A hub name is fetched from the hub that vLLM would use, with `options` such as a revision."""
    return folder_of(name, ["*.json", "*.safetensors"] if weights else ["*.json"], **options)


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        config["architectures"][0]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder} has no config.json that names an architecture ({error!r})") from None
    return config


def has_tokenizer(folder: Path) -> bool:
    patterns = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
    return any(any(folder.glob(pattern)) for pattern in patterns)
