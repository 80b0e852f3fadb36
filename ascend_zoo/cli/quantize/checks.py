"""Checks the source before quantization, which takes hours, and the result afterwards."""

import math
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint import BuildContext, Files, detect_format
from ascend_zoo.checkpoint.errors import some
from ascend_zoo.checkpoint.files.folder import read_json
from ascend_zoo.checkpoint.formats.detect import DESCRIPTION
from ascend_zoo.checkpoint.names import with_own_names
from ascend_zoo.cli.quantize.recipe import Recipe
from ascend_zoo.overrides import text_settings
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.loading import Loader


def require_served(architecture: str) -> None:
    if architecture not in registry.MODELS:
        raise ValueError(f"{architecture} is not in ascend-zoo, which has {', '.join(registry.MODELS)}")


def open_checkpoint(folder: Path) -> Files:
    """Open a checkpoint, checking its tensors' names, shapes and types against the model and its draft."""
    settings = text_settings(read_json(folder / "config.json"))
    family = registry.load_class(registry.MODELS[settings["architectures"][0]])
    model = family(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    format = detect_format(folder, settings.get("quantization_config"), "int8")
    modules = tuple(f"{name}." for name in model.draft_modules())
    has_draft = any(name.startswith(modules) for name in Files(folder).stored)
    layers = [model, draft] if has_draft and (draft := model.mtp()) else [model]
    return Loader(layers, BuildContext(format, torch.bfloat16, 1, Mesh())).open(folder)


def require_space(files: Files, output: Path, recipe: Recipe | None) -> None:
    bits = 4 if recipe and "W4A8_DYNAMIC" in recipe.layers.values() else 8
    counts = (
        math.prod(each.shape) * (8 if name.endswith("_packed") else 1) for name, each in files.stored.items()
    )
    least = sum(counts) * bits / 8
    if (free := shutil.disk_usage(output).free) < least:
        raise OSError(f"The result needs over {least / 1e9:.1f} GB, and OUT's disk has {free / 1e9:.1f} GB")


def check_output(source: Files, output: Path, type_of: Callable[[str], str]) -> str:
    """Check that each weight has its requested type, scales are finite and it loads. Returns a summary."""
    description, files = with_own_names(read_json(output / DESCRIPTION)), Files(output)
    names = (name.removesuffix("_packed") for name in source.stored)
    asked = {name: type_of(name.removesuffix(".weight")) for name in names if name.endswith(".weight")}
    faults = [
        f"{name} is {description.get(name) if name in files.stored else 'missing'}, not {kind}"
        for name, kind in asked.items()
        if name not in files.stored or description.get(name) != kind
    ]
    for name, stored in files.stored.items():
        if name.endswith("_scale") and not stored.read().isfinite().all():
            faults.append(f"{name} is not finite")
    counts = Counter(kind for kind in asked.values() if kind != "FLOAT")
    if faults or not counts:
        raise ValueError(
            f"The result is not quantized as asked, and was discarded: {some(faults) or 'all is FLOAT'}. "
            "Check that the source model generates sound text, or try another --scheme."
        )
    open_checkpoint(output)
    kinds = ", ".join(f"{count} linear layers in {kind}" for kind, count in counts.items())
    return f"{kinds}. Its weights take {gigabytes(files):.3g} GB, and the original's {gigabytes(source):.3g}."


def gigabytes(files: Files) -> float:
    return sum(path.stat().st_size for path in {each.path for each in files.stored.values()}) / 1e9
