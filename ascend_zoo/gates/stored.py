"""A checkpoint's tensors, read the plain way: whole, and all at once."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor


@dataclass(frozen=True)
class Stored:
    """Tensors by name, and ModelSlim's type for each that has one."""

    tensors: dict[str, Tensor]
    kinds: dict[str, str]

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any]) -> "Stored":
        """FP8 comes back as float32: W[i, j] = fp8[i, j] * weight_scale_inv[i // rows, j // columns]."""
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise FileNotFoundError(f"{folder} holds no *.safetensors file")
        tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
        description = folder / "quant_model_description.json"
        if description.exists():
            return cls(tensors, json.loads(description.read_text()))
        if quantization := config.get("quantization_config"):
            if quantization.get("quant_method") != "fp8" or not quantization.get("weight_block_size"):
                raise ValueError(f"The reference reads block FP8 and ModelSlim, not {quantization}")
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

        return Stored(under_new_names(self.tensors), under_new_names(self.kinds))


def rename(name: str, prefixes: dict[str, str | None]) -> str | None:
    """Replace the first of `prefixes` that the name starts with. One that maps to None drops the name."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return None if new is None else new + name.removeprefix(old)
    return name
