"""The vLLM platform. It loads in the middle of `import vllm.config`, so most imports must wait."""

import logging
import os
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from ascend_zoo.plugin.choice import VARIABLE, usable_device
from ascend_zoo.plugin.releases import check_release, explain_missing_interfaces

if TYPE_CHECKING:
    from vllm.config import VllmConfig

START_UP_SECONDS = 24 * 3600  # time to download and read a model of 640 GiB. A failure ends the wait sooner

# vLLM's API servers give up on the engines after 600 s, and read this as they are imported.
os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(START_UP_SECONDS))
# vLLM imports this module, which warns if it finds a CUDA toolkit but no GPU.
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in record.msg)


class AscendPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = usable_device()  # vLLM hands both to torch.device
    dist_backend = "hccl" if device_type == "npu" else "gloo"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_device_key = "NPU"  # on a CPU too: Ray's executor needs the name of an accelerator that Ray knows
    ray_noset_device_env_vars: ClassVar[list[str]] = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]
    additional_env_vars: ClassVar[list[str]] = [VARIABLE]
    supported_quantization: ClassVar[list[str]] = ["ascend", "fp8", "deepseek_v4_fp8", "compressed-tensors"]

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    @explain_missing_interfaces()
    def pre_register_and_update(cls, parser: Any = None) -> None:
        check_release()
        from ascend_zoo.plugin.config.quantization import register_quantization_names

        register_quantization_names(cls.supported_quantization)
        if parser is not None:
            from ascend_zoo.plugin.frontend.arguments import adapt_parser

            adapt_parser(parser)

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        from ascend_zoo.plugin.config.migration import variables_hidden

        with variables_hidden():
            super().validate_environ(hard_fail)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from ascend_zoo.checkpoint.errors import unsupported

        if quant not in cls.supported_quantization:
            raise unsupported(f"Quantization {quant!r}")

    @classmethod
    @explain_missing_interfaces()
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from ascend_zoo.plugin.config.hooks import apply_defaults

        apply_defaults(vllm_config)

    @classmethod
    @explain_missing_interfaces()
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from ascend_zoo.plugin.config.hooks import check_and_update

        check_and_update(vllm_config)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from ascend_zoo.plugin.config.refusals import refuse_request

        refuse_request(params)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "Ascend NPU" if cls.device_type == "npu" else "CPU"

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.get_device_module(device).set_device(device)

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def check_and_update_eplb_config(cls, parallel_config: Any) -> None:
        """vLLM's communicators go unused, and eplb/config.py checks the rest."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "ascend_zoo.plugin.kv.pool.SharedPool"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        """This concerns only vLLM's own tensors, which are never copied to the device."""
        return False

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The block size is final: there are no vLLM attention backends to consult."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's CUDA extensions stay unloaded."""
