"""Reads a checkpoint's tensors for the reference, whole and without the server's loader."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ascend_zoo.gates.reference.linear import UNFOLDED


@dataclass(frozen=True)
class Stored:
    """Tensors by name, and ModelSlim's type for each that has one."""

    tensors: dict[str, Tensor]
    kinds: dict[str, str]
    packs_int4: bool = True

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any], prefixes: tuple[str, ...] = ("",)) -> "Stored":
        """The tensors whose names start with one of `prefixes`.

        FP8 comes back as float32: W[i, j] = fp8[i, j] * weight_scale_inv[i // rows, j // columns].
        If the config has the gate's own key `fp8_as_int8`, MLP weights then become W8A8_DYNAMIC.
        """
        tensors: dict[str, Tensor] = {}
        for file, names in tensor_names(folder).items():
            if wanted := [name for name in names if name.startswith(prefixes)]:
                with safe_open(file, "pt") as opened:
                    tensors |= {name: opened.get_tensor(name) for name in wanted}
        quantization = config.get("quantization_config") or {}
        method = quantization.get("quant_method")
        if (kinds := description(folder, config)) is not None:
            return cls(tensors, kinds, "version" in kinds)
        if method == "compressed-tensors" and quantization.get("format") == "int-quantized":
            return cls(tensors, as_modelslim(tensors))
        if method != "fp8" or not quantization.get("weight_block_size"):
            supported = "block FP8, ModelSlim and int8 compressed-tensors"
            raise ValueError(f"The reference reads {supported}, not {quantization}")
        rows, columns = quantization["weight_block_size"]
        for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
            scale = tensors.pop(name).repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            name = name.removesuffix("_scale_inv")
            weight = tensors[name].float()
            tensors[name] = weight * scale[: weight.shape[0], : weight.shape[1]]
        return cls(tensors, round_mlps(tensors) if config.get("fp8_as_int8") else {})


def round_mlps(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Rounds each row of MLP weights in steps of its largest magnitude / 127. Gives the new types."""
    names = [name for name in tensors if re.search(r"\.(gate|up|down)_proj\.weight$", name)]
    for name in names:
        weight = tensors[name].float()
        step = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        tensors[name] = (weight / step).round().to(torch.int8)
        tensors |= {f"{name}_scale": step, f"{name}_offset": torch.zeros(1)}
    return dict.fromkeys(names, "W8A8_DYNAMIC")


def draft_prefixes(config: dict[str, Any]) -> list[str]:
    """The tensors that only a draft reads."""
    first, count = config["num_hidden_layers"], config.get("num_nextn_predict_layers") or 0
    return ["mtp.", "rot.", *(f"model.layers.{first + index}." for index in range(count))]


def shards(folder: Path) -> list[Path]:
    """The files of the first index whose files all exist. Converters may leave their source's index too."""
    for index in sorted(folder.glob("[!.]*.safetensors.index.json"), reverse=True):
        try:
            files = [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{index} is damaged ({error!r}): fetch it again") from None
        if all(file.exists() for file in files):
            return sorted(files)
    return sorted(folder.glob("[!.]*.safetensors"))


def tensor_names(folder: Path) -> dict[Path, list[str]]:
    names = {}
    for file in shards(folder):
        try:
            with safe_open(file, "pt") as opened:
                names[file] = opened.keys()
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged ({error}): fetch it again") from None
    if not names:
        raise FileNotFoundError(f"{folder} holds no *.safetensors file")
    ((name, count),) = Counter(chain(*names.values())).most_common(1) or [("", 0)]
    if count > 1:
        raise ValueError(f"{name} is in {count} files of {folder}: remove the stale one")
    return names


def description(folder: Path, config: dict[str, Any]) -> dict[str, Any] | None:
    """ModelSlim's type for each tensor. It is empty for a float checkpoint, and None for another format."""
    if files := sorted(folder.glob("quant_model_description*.json")):
        return json.loads(files[0].read_bytes())
    quantization = config.get("quantization_config") or {}
    return quantization if (quantization.get("quant_method") or "ascend") == "ascend" else None


def scheme_of(folder: Path, config: dict[str, Any]) -> str:
    """float, fp8, w8a16, w8a8 or w4a8: the coarsest that any layer has."""
    kinds = description(folder, config)
    if kinds is None:
        return "fp8" if config["quantization_config"]["quant_method"] == "fp8" else "w8a8"
    used = {kind.partition("_")[0].lower() for name, kind in kinds.items() if name.endswith(".weight")}
    return next((scheme for scheme in ("w4a8", "w8a8", "w8a16") if scheme in used), "float")


def as_modelslim(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Infer ModelSlim's types for compressed-tensors' W8A8 layers, and add any absent zero points."""
    kinds = {}
    for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        tensors[f"{layer}.weight_offset"] = tensors.pop(f"{layer}.weight_zero_point", torch.zeros(1))
        if static := f"{layer}.input_scale" in tensors:
            tensors.setdefault(f"{layer}.input_zero_point", torch.zeros(1))
        kinds[f"{layer}.weight"] = UNFOLDED if static else "W8A8_DYNAMIC"
    return kinds
