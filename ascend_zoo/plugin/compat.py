"""The vLLM interfaces that are not promised to be stable. A difference between releases belongs here."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ascend_zoo.runtime.caches import Caches


class LoaderDecides(QuantizationConfig):
    """Lets vLLM accept a quantization's name. Our loader reads the scheme from the checkpoint itself."""

    @classmethod
    def get_name(cls) -> str:
        return "ascend"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LoaderDecides":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        """vLLM's layers, which would ask, are never built."""


class Ascend(LoaderDecides):
    @classmethod
    def override_quantization_method(cls, stored: Any, asked: str | None, **_: Any) -> str | None:
        """A ModelSlim export may still carry its source's FP8 settings in config.json."""
        return asked if asked == "ascend" else None


def register_quantization_names(names: Iterable[str]) -> None:
    if "ascend" not in QUANTIZATION_METHODS:
        for name in names:
            register_quantization_config(name)(Ascend if name == "ascend" else LoaderDecides)


def declare_caches(caches: Caches) -> dict[str, Any]:
    """Pages of unequal widths form one group, with one block table."""
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
    from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

    declared = {}
    for name, cache in caches.paged.items():
        _, heads, size = cache.page_shape
        spec = AttentionSpec(
            caches.block_size, num_kv_heads=heads, head_size=size, head_size_v=0, dtype=cache.dtype
        )
        declared[name] = FullAttentionManager.layer_config(spec)
    options = caches.options
    span = caches.block_size if options.prefix_caching else options.max_length  # of one block of state
    for group in range(caches.groups):
        declared[f"states.{group}"] = MambaManager.layer_config(
            MambaSpec(span, ((caches.block_bytes,),), (torch.int8,)),
            enable_prefix_caching=options.prefix_caching,
            num_speculative_blocks=options.drafts,
        )
    return declared
