"""Downloads from the hub that vLLM would use: Hugging Face, or ModelScope under VLLM_USE_MODELSCOPE."""

import os
from pathlib import Path
from typing import Any


def uses_modelscope() -> bool:
    return os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")


def download(name: str, patterns: list[str], **options: Any) -> Path:
    if uses_modelscope():
        try:
            from modelscope import snapshot_download
        except ImportError as error:
            raise OSError(f"VLLM_USE_MODELSCOPE is set ({error}); install modelscope, or unset it") from error
    else:
        from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=patterns, **options))


def folder_of(name: str | Path, patterns: list[str], **options: Any) -> Path:
    """A checkpoint's folder as it is, or the files that match from a hub name."""
    if Path(name).is_dir():
        return Path(name)
    if isinstance(name, Path) or Path(name).exists() or name[:1] in "/.~" or name.count("/") != 1:
        raise FileNotFoundError(f"{name} is not a folder: give a checkpoint's folder or its hub name")
    try:
        return download(name, patterns, **options)
    except (OSError, ValueError) as error:
        raise OSError(f"{name} is not a folder, and the hub did not supply it: {error}") from error
