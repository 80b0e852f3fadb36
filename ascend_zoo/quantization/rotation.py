"""QuaRot rotates the residual stream: s' = s @ R. A draft that was trained on s needs that undone."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import CheckpointError, Format, Weights
from ascend_zoo.checkpoint.module import Module
from ascend_zoo.checkpoint.weights import fill

REMEDY = "use an export that has it or is not rotated, or the ngram method"


class Unrotate(Module):
    """s = s' @ Rᵀ, or the identity if the target was not rotated."""

    def __init__(self, target: Format, weights: Weights, hidden: int) -> None:
        super().__init__()
        self.matrix = None
        if not target.rotated:
            return
        if target.rotation is None:
            raise CheckpointError(
                "The model was rotated (QuaRot), and the draft needs the global_rotation file, which its "
                f"description does not name; {REMEDY}"
            )
        self.matrix = weights.empty(hidden, hidden, dtype=weights.dtype)
        if not self.matrix.is_meta:
            fill(self.matrix, read_rotation(target.rotation, hidden))

    def __call__(self, states: Tensor) -> Tensor:
        """`states` is [T, n * hidden]: n hidden states, concatenated."""
        if self.matrix is None:
            return states
        return kernels.linear(states.reshape(-1, len(self.matrix)), self.matrix).view(states.shape)


def read_rotation(path: Path, hidden: int) -> Tensor:
    try:
        matrix = load_file(path).get("global_rotation")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"The draft needs the model's rotation, {path} ({error}); {REMEDY}") from error
    if matrix is None or matrix.shape != (hidden, hidden) or not matrix.isfinite().all():
        raise CheckpointError(f"{path} holds no finite global_rotation [{hidden}, {hidden}]; {REMEDY}")
    return matrix
