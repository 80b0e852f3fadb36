"""How a checkpoint stores its linear layers, and so which scheme each one runs in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ascend_zoo.checkpoint.errors import CheckpointError, read_json

DESCRIPTION = "quant_model_description.json"
Fp8Weights = Literal["int8", "bf16"]


class Format:
    """Floating-point weights, as transformers saves them."""

    fp8_block: tuple[int, int] | None = None
    rotated = False  # QuaRot has turned the residual stream
    rotates_for_mtp = False  # and MTP takes the target's state through the stored matrix `rot`

    def scheme(self, layer: str) -> str:
        return "FLOAT"

    def adds(self, tensor: str) -> bool:
        """Whether a tensor that the architecture lacks, such as a smoothed norm's bias, is stored."""
        return False


@dataclass
class ModelSlim(Format):
    description: dict[str, Any]

    def __post_init__(self) -> None:
        self.rotates_for_mtp = bool(self.description.get("is_rot_used"))
        self.rotated = self.rotates_for_mtp or "quarot" in (self.description.get("optional") or {})
        for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type", "indexer_quant_type"):
            if self.description.get(key):
                raise CheckpointError(
                    f"{DESCRIPTION} asks for a quantized cache ({key}: {self.description[key]}), "
                    "which is not supported; use a checkpoint that quantizes only its linear layers"
                )

    def scheme(self, layer: str) -> str:
        if f"{layer}.weight" not in self.description:
            raise CheckpointError(
                f"{DESCRIPTION} gives no type for {layer}.weight; "
                "the description and config.json must come from the same export"
            )
        return str(self.description[f"{layer}.weight"])

    def adds(self, tensor: str) -> bool:
        return tensor in self.description


@dataclass
class BlockFp8(Format):
    """FP8 weights with a scale for each block. A2 and A3 have no FP8 product, so they are converted."""

    fp8_block: tuple[int, int]
    into: Fp8Weights = "int8"

    def scheme(self, layer: str) -> str:
        in_mlp = layer.endswith((".gate_proj", ".up_proj", ".down_proj"))
        return "W8A8_DYNAMIC" if in_mlp and self.into == "int8" else "FLOAT"

    def __str__(self) -> str:
        if self.into == "bf16":
            return "FP8 weights are widened to 16 bits while loading"
        return (
            "FP8 MLP and expert weights become int8 while loading (weights per channel, activations per "
            """token) and the rest 16-bit; --additional-config '{"fp8_weights": "bf16"}' widens them all"""
        )


def detect_format(folder: Path, settings: dict[str, Any] | None, fp8_weights: Fp8Weights) -> Format:
    """`settings` is config.json's quantization_config. A description outranks it: exports leave it stale."""
    if (folder / DESCRIPTION).exists():
        return ModelSlim(read_json(folder / DESCRIPTION))
    if not settings:
        return Format()
    method = settings.get("quant_method")
    if method == "fp8" and settings.get("weight_block_size"):
        rows, columns = settings["weight_block_size"]
        return BlockFp8((rows, columns), fp8_weights)
    raise CheckpointError(
        f"quantization {method!r} in config.json is not supported; "
        "use a float checkpoint, a block-scaled FP8 one, or a ModelSlim W8A8 export"
    )
