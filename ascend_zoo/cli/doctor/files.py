"""The launch's checkpoints: where they are on this machine, and what to assume of one that is only JSON."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ascend_zoo.checkpoint import Format
from ascend_zoo.cli.quantize.recipe import Recipe, catalogue

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
RELATIVES = {"GlmMoeDsaForCausalLM": "DeepseekV32ForCausalLM"}  # which have the same layers


def holds(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def local_folder(name: str, revision: str | None, cache: str | None) -> Path:
    """A folder, or what a hub's cache already has of a name."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute() or name.startswith(".") or Path(name).exists():
        raise ValueError(f"{name} is not a folder; check the path")
    with suppress(OSError, ValueError):
        return Path(snapshot_download(name, revision=revision, cache_dir=cache, local_files_only=True))
    modelscope = Path(cache or os.environ.get("MODELSCOPE_CACHE") or Path.home() / ".cache/modelscope/hub")
    for folder in (modelscope / "models" / name, modelscope / name):
        if folder.is_dir():
            return folder
    raise ValueError(
        f"{name} is not a folder, no hub's cache here has it, and doctor opens no connection; "
        f"give a folder with its config.json, or first run `hf download {name} --include '*.json'`"
    )


class ByRecipe(Format):
    """What `ascend-zoo quantize` would write."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def scheme(self, layer: str) -> str:
        return self.recipe.type_of(layer)


def usual_w8a8(model: Any) -> Format | None:
    """For vLLM's ModelConfig: the family's recipe, if it is to be quantized and the folder omits how."""
    stored = getattr(model.hf_config, "quantization_config", None) or {}
    described = holds(Path(model.model), "quant_model_description*.json", *WEIGHTS)
    if model.quantization != "ascend" or described or any(name.endswith(".weight") for name in stored):
        return None
    architecture = RELATIVES.get(model.architectures[0], model.architectures[0])
    recipe = catalogue(model.hf_text_config.num_hidden_layers).get(architecture, {}).get("w8a8")
    return ByRecipe(recipe) if recipe else None
