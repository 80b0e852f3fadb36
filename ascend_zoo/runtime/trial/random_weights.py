"""A checkpoint that is made up as it is read, with values that keep activations near 1."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ascend_zoo.checkpoint import Listing
from ascend_zoo.checkpoint.files.sources import TYPES, Index, Wanted

INT8_SPREAD = 74  # the root mean square of uniform int8 values
USUAL_INPUTS = 4096  # the input size assumed for a layer whose scales are read before its matrix
PERIOD = 1_000_003  # a prime, so that no two rows or tiles of a matrix are alike
STEP = 1 / 32  # the scale of static int8 quantization


@dataclass
class RandomWeights(Listing):
    packs_int4: bool = True
    inputs: dict[str, int] = field(default_factory=dict)  # each int8 layer's input size, to set its scales

    def read(self, name: str, wanted: Wanted, index: Index) -> Tensor:
        """Ranks that read the same part get the same values."""
        shape = super().read(name, wanted, index).shape
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{index}".encode()))
        layer, _, kind = name.rpartition(".")
        if math.prod(shape) > 2 * PERIOD:  # drawing every value of a large matrix would take seconds
            sample = self.draw(layer, kind, wanted, (PERIOD,), generator)
            return sample.repeat(math.prod(shape) // PERIOD + 1)[: math.prod(shape)].view(shape)
        return self.draw(layer, kind, wanted, shape, generator)

    def draw(
        self, layer: str, kind: str, wanted: Wanted, shape: Sequence[int], generator: torch.Generator
    ) -> Tensor:
        dtype = TYPES[wanted.types[0]]
        if dtype == torch.int8:
            self.inputs[layer], most = wanted.shape[-1], 128 if self.packs_int4 else 8
            return torch.randint(-most, most, shape, dtype=dtype, generator=generator)
        if kind == "d2t" or kind.endswith(("offset", "zero_point")):
            return torch.zeros(shape, dtype=dtype)
        if kind in ("input_scale", "kv_cache_scale"):
            return torch.full(shape, STEP)
        values = torch.randn(shape, generator=generator)
        if kind in ("weight_scale", "deq_scale"):
            scale = (values / 8).exp() / (INT8_SPREAD * self.inputs.get(layer, USUAL_INPUTS) ** 0.5)
            return scale * STEP if kind == "deq_scale" else scale
        if len(wanted.shape) > 1:
            return values.div_(wanted.shape[-1] ** 0.5)
        if not dtype.is_floating_point:
            return (values * 1000).to(dtype)
        return values / 8 + (kind == "weight")
