"""Finds a launch's checkpoints offline, and assumes a quantization for a folder that has no weights yet."""

import os
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from ascend_zoo.checkpoint import Format
from ascend_zoo.cli.quantize.recipe import Recipe, catalogue

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
MARKERS = ("config.json", "tokenizer_config.json", "adapter_config.json")  # of a model, tokenizer or adapter
RELATIVES = {"GlmMoeDsaForCausalLM": "DeepseekV32ForCausalLM"}  # same layers, so the same recipe


def holds(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def local_folder(name: str, revision: str | None, cache: str | None) -> Path:
    """`name` itself if it is a folder, or else its folder in Hugging Face's or ModelScope's cache."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute() or name.startswith(".") or Path(name).exists():
        raise ValueError(f"{name} is not a folder; check the path")
    with suppress(ValueError):  # not a valid Hugging Face name
        for file in MARKERS:
            if isinstance(cached := try_to_load_from_cache(name, file, cache, revision), str):
                return Path(cached).parent
    root = Path(cache or os.environ.get("MODELSCOPE_CACHE") or Path.home() / ".cache/modelscope")
    # ModelScope's layouts, newest first
    snapshot = Path("models", name.replace("/", "--"), "snapshots", revision or "master")
    for base, path in product((root, root / "hub"), (snapshot, Path("models", name), Path(name))):
        if (base / path).is_dir():
            return base / path
    raise ValueError(
        f"{name} is not a folder, no hub's cache here has it, and doctor opens no connection; give a folder "
        f"with its config.json, or first run `hf download {name} --include '*.json'` or, for ModelScope, "
        f"`modelscope download --model {name} --include '*.json'`"
    )


class ByRecipe(Format):
    """The format that `ascend-zoo quantize` would write with a recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def scheme(self, layer: str) -> str:
        return self.recipe.type_of(layer)


def named_scheme(model: Any) -> str:
    return "w4a8" if "w4a8" in str(model.model).lower() else "w8a8"


def usual_format(model: Any) -> Format | None:
    """The family's W8A8 format, if a ModelConfig asks for quantization that its folder does not describe.

    If the folder's name says W4A8, so is the format.
    """
    stored = getattr(model.hf_config, "quantization_config", None) or {}
    described = holds(Path(model.model), "quant_model_description*.json", *WEIGHTS)
    if model.quantization != "ascend" or described or any(name.endswith(".weight") for name in stored):
        return None
    architecture = RELATIVES.get(model.architectures[0], model.architectures[0])
    recipe = catalogue(model.hf_text_config.num_hidden_layers).get(architecture, {}).get(named_scheme(model))
    return ByRecipe(recipe) if recipe else None
