"""What a layer may ask of the way in which a checkpoint is stored."""

from pathlib import Path
from typing import Literal


class Format:
    """Floating-point weights, as transformers saves them."""

    fp8_block: tuple[int, int] | None = None
    packs_int4 = True  # two values to a byte
    rotated = False  # QuaRot has turned the residual stream
    rotation: Path | None = None  # the file with its matrix, if the export kept one
    rotates_for_mtp = False  # the MTP layer's states pass through rot.weight
    # Whether quantization changed what the layers read, so that a float model's adapter would be wrong.
    changed_inputs: Literal["rotated", "smoothed", "smoothed or rotated", "unknown"] | None = None
    smooth_scales: Path | None = None  # the file of scales that adapts an adapter to a smoothed model

    def scheme(self, layer: str) -> str:
        return "FLOAT"

    def adds(self, tensor: str) -> bool:
        """Whether a tensor that the architecture lacks, such as a smoothed norm's bias, is stored."""
        return False
