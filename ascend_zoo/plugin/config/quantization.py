"""Makes vLLM accept the names of our quantization schemes."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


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
