"""Runs msmodelslim's command line on a CPU, with its quantizers and writers unchanged.

This script runs in msmodelslim's own environment, so it cannot import ascend_zoo.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

MATMULS = {F.linear, F.scaled_dot_product_attention, torch.matmul, torch.Tensor.matmul, torch.bmm}
DEVICE_MOVES = {torch.Tensor.to, torch._C._nn._parse_to}


class OnCpu(TorchFunctionMode):
    """Runs matmuls in float32, as 16-bit ones are slow on most CPUs, and redirects "npu" to "cpu"."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def call(change: Callable) -> Any:
            return function(*map(change, args), **{key: change(x) for key, x in (kwargs or {}).items()})

        if function in MATMULS and args[0].is_floating_point():
            result = call(lambda x: x.float() if torch.is_tensor(x) and x.is_floating_point() else x)
            return result.to(args[0].dtype)
        if function is torch.Tensor.npu:  # type: ignore[attr-defined]
            return args[0]
        if function in DEVICE_MOVES:
            return call(lambda x: "cpu" if isinstance(x, str | torch.device) and "npu" in str(x) else x)
        return function(*args, **(kwargs or {}))


def adapt_deepseek_v3() -> None:
    """Make transformers' V3 behave like DeepSeek's remote code, which msmodelslim's adapter expects."""
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

    class DeepseekV3DecoderLayer(v3.DeepseekV3DecoderLayer):
        def forward(self, x: Any, attention_mask: Any = None, position_ids: Any = None, **_: Any) -> tuple:
            self.self_attn.config._attn_implementation = "eager"  # unset in the layers that the adapter adds
            angles = v3.DeepseekV3RotaryEmbedding(self.self_attn.config)(x, position_ids)
            return (super().forward(x, attention_mask, position_ids, position_embeddings=angles),)

        def _load_from_state_dict(self, *arguments: Any) -> None:
            for weight in self.parameters():  # the adapter scales FP8 weights in place
                if weight.dtype == torch.float8_e4m3fn:
                    weight.data = weight.data.bfloat16()
            super()._load_from_state_dict(*arguments)

    class DeepseekV3TopkRouter(v3.DeepseekV3TopkRouter):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            bias = self._buffers.pop("e_score_correction_bias")  # msmodelslim ignores buffers
            self.e_score_correction_bias = torch.nn.Parameter(bias.float())

    v3.DeepseekV3DecoderLayer, v3.DeepseekV3TopkRouter = DeepseekV3DecoderLayer, DeepseekV3TopkRouter


def watch_smoothing() -> Callable[[], None]:
    """Record the smoothing scales of each linear layer, for LoRA. Returns a function that saves them."""
    from msmodelslim.processor.anti_outlier.common import subgraph_fusion
    from safetensors.torch import save_file

    apply, complete = subgraph_fusion.apply_smooth_scale_shift, True
    recorded: dict[str, torch.Tensor] = {}

    def wrapper(layer: Any, scales: torch.Tensor, shift: Any = None, layer_name: str | None = None) -> None:
        nonlocal complete
        apply(layer, scales, shift, layer_name)
        if layer.weight.ndim == 2:  # skip norms, which LoRA does not adapt
            name = f"{layer_name}.{'inputs' if len(scales) == 1 else 'outputs'}"
            recorded[name] = recorded.get(name, 1) * scales.flatten().float()
            complete &= layer_name is not None and shift is None

    def save() -> None:
        if recorded and complete:
            save_file(recorded, "smooth_scales.safetensors")

    subgraph_fusion.apply_smooth_scale_shift = wrapper
    return save


def main() -> None:
    from msmodelslim.cli.__main__ import main as modelslim

    adapt_deepseek_v3()
    # V3.2's adapter calls Tensor.npu(). This declares the method, and OnCpu implements it.
    torch.utils.rename_privateuse1_backend("npu")
    torch.utils.generate_methods_for_privateuse1_backend()
    gc.freeze()  # speeds up the garbage collection that msmodelslim runs after every step
    save_scales = watch_smoothing()
    with OnCpu():
        modelslim()
    save_scales()


if __name__ == "__main__":
    main()
