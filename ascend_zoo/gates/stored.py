"""A checkpoint's tensors, read the plain way: whole, and all at once."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ascend_zoo.gates.linear import UNFOLDED


@dataclass(frozen=True)
class Stored:
    """Tensors by name, and ModelSlim's type for each that has one."""

    tensors: dict[str, Tensor]
    kinds: dict[str, str]
    packs_int4: bool = True

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any]) -> "Stored":
        """FP8 comes back as float32: W[i, j] = fp8[i, j] * weight_scale_inv[i // rows, j // columns]."""
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise FileNotFoundError(f"{folder} holds no *.safetensors file")
        tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
        quantization = config.get("quantization_config") or {}
        method = quantization.get("quant_method") or "ascend"
        descriptions = [
            json.loads(file.read_text()) for file in sorted(folder.glob("quant_model_description*.json"))
        ]
        if descriptions or method == "ascend":
            kinds = descriptions[0] if descriptions else quantization
            return cls(tensors, kinds, "version" in kinds)
        if method == "compressed-tensors" and quantization.get("format") == "int-quantized":
            return cls(tensors, as_modelslim(tensors))
        if method != "fp8" or not quantization.get("weight_block_size"):
            raise ValueError(
                f"The reference reads block FP8, ModelSlim and int8 compressed-tensors, not {quantization}"
            )
        rows, columns = quantization["weight_block_size"]
        for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
            scale = tensors.pop(name).repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            name = name.removesuffix("_scale_inv")
            weight = tensors[name].float()
            tensors[name] = weight * scale[: weight.shape[0], : weight.shape[1]]
        return cls(tensors, {})

    def renamed(self, prefixes: dict[str, str | None]) -> "Stored":
        def under_new_names(items: dict[str, Any]) -> dict[str, Any]:
            return {new: value for name, value in items.items() if (new := rename(name, prefixes))}

        return Stored(under_new_names(self.tensors), under_new_names(self.kinds), self.packs_int4)


def as_modelslim(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The types of compressed-tensors' W8A8 layers, told from their tensors. Absent zero points are added."""
    kinds = {}
    for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        tensors[f"{layer}.weight_offset"] = tensors.pop(f"{layer}.weight_zero_point", torch.zeros(1))
        if static := f"{layer}.input_scale" in tensors:
            tensors.setdefault(f"{layer}.input_zero_point", torch.zeros(1))
        kinds[f"{layer}.weight"] = UNFOLDED if static else "W8A8_DYNAMIC"
    return kinds


def rename(name: str, prefixes: dict[str, str | None]) -> str | None:
    """Replace the first of `prefixes` that the name starts with. One that maps to None drops the name."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return None if new is None else new + name.removeprefix(old)
    return name
