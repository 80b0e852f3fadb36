"""W8A8_MIX: one int8 weight with both static and dynamic scales. The dynamic ones are used."""

from collections.abc import Iterable, Sequence

from ascend_zoo.quantization.dynamic import DynamicExperts, DynamicLinear
from ascend_zoo.quantization.method import Expert
from ascend_zoo.quantization.shard import Shard


def skip_static(parts: Iterable[Shard]) -> None:
    for part in parts:
        for suffix in ("input_scale", "input_offset", "deq_scale", "quant_bias"):
            part.weights.skip(suffix)


class MixedLinear(DynamicLinear):
    def __init__(self, parts: Sequence[Shard]) -> None:
        super().__init__(parts)
        skip_static(parts)


class MixedExperts(DynamicExperts):
    def __init__(self, experts: Sequence[Expert]) -> None:
        super().__init__(experts)
        skip_static(part for expert in experts for part in expert)
