"""On the virtual NPU: what a V3.2 layer with experts launches while a decode is captured.

A capture computes nothing, so the weights are constants and the heads can be the real 128.
"""

import torch
from transformers import DeepseekV32Config

from ascend_zoo.checkpoint import Listing, Weights
from ascend_zoo.models.deepseek_v3_2.model import DeepseekV32ForCausalLM
from ascend_zoo.runtime.runner import Runner
from ascend_zoo.runtime.types import Options

SMALL = {"hidden_size": 1024, "vocab_size": 128, "moe_intermediate_size": 32, "num_hidden_layers": 1}
OPTIONS = Options(max_requests=2, max_tokens=8, max_length=128, graph_sizes=[2])


class Constants(Listing):
    def read(self, name, wanted, index):
        listed = super().read(name, wanted, index)
        return torch.tensor(0 if "offset" in name else 1, dtype=listed.dtype).expand(listed.shape)


@torch.inference_mode()
def launches(device, trace, format, experts):
    config = DeepseekV32Config(
        **SMALL, first_k_dense_replace=0, n_routed_experts=experts, n_group=4, topk_group=2
    )
    model = DeepseekV32ForCausalLM(config)
    model.load(Weights(format, torch.bfloat16, OPTIONS.positions, source=Constants(), device=device.torch))
    (block,) = model.model.layers
    events = []

    def as_a_later_layer(_, arguments):
        """One that has a residual, and finds the step's cos and sin looked up."""
        x, _, rope, batch = arguments
        assert rope.cos_sin
        trace.read()
        return x, x, rope, batch

    block.register_forward_pre_hook(as_a_later_layer)
    block.register_forward_hook(lambda *_: events.append(trace.read().splitlines()))
    device.new_pool()
    Runner(model, None, OPTIONS, device).start(blocks=4)
    return events[-1]
