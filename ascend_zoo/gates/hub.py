"""Finds a checkpoint's folder, and reads its config.json."""

import json
import os
from pathlib import Path
from typing import Any


def locate(name: str | Path, *, weights: bool = True, **options: str | None) -> Path:
    """A hub name is fetched from the hub that vLLM would use, with `options` such as a revision."""
    if Path(name).is_dir():
        return Path(name)
    if isinstance(name, Path) or name.startswith(("/", ".", "~")) or name.count("/") != 1:
        raise FileNotFoundError(f"{name} is not a folder: give a checkpoint's folder or its hub name")
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        from modelscope import snapshot_download
    else:
        from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"] if weights else ["*.json"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except (OSError, ValueError) as error:
        raise OSError(f"{name} is not a folder, and the hub did not supply it: {error}") from error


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
