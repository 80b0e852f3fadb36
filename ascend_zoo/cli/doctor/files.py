"""The launch's checkpoints: where they are on this machine, and what to assume of one that is only JSON."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from ascend_zoo.checkpoint import Format
from ascend_zoo.cli.quantize.recipe import Recipe, catalogue

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
MARKERS = ("config.json", "tokenizer_config.json", "adapter_config.json")  # of a model, tokenizer or adapter
RELATIVES = {"GlmMoeDsaForCausalLM": "DeepseekV32ForCausalLM"}  # which have the same layers


def holds(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def local_folder(name: str, revision: str | None, cache: str | None) -> Path:
    """A folder, or what a hub's cache already has of a name."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute() or name.startswith(".") or Path(name).exists():
        raise ValueError(f"{name} is not a folder; check the path")
    with suppress(ValueError):  # the name cannot be a hub's
        for file in MARKERS:
            if isinstance(cached := try_to_load_from_cache(name, file, cache, revision), str):
                return Path(cached).parent
    root = Path(cache or os.environ.get("MODELSCOPE_CACHE") or Path.home() / ".cache/modelscope")
    # ModelScope's layouts, newest first
    snapshot = Path("models", name.replace("/", "--"), "snapshots", revision or "master")
    for folder in (
        base / path for base in (root, root / "hub") for path in (snapshot, Path("models", name), name)
    ):
        if folder.is_dir():
            return folder
    raise ValueError(
        f"{name} is not a folder, no hub's cache here has it, and doctor opens no connection; give a folder "
        f"with its config.json, or first run `hf download {name} --include '*.json'` or, for ModelScope, "
        f"`modelscope download --model {name} --include '*.json'`"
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
