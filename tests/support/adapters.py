"""LoRA adapters that PEFT itself writes, and PEFT's reading of them as the reference."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ascend_zoo.checkpoint.adapter import read_adapter
from ascend_zoo.runtime.types import Adapter
from tests.support.miniatures import Remembering, reference
from tests.support.parity import LIMIT, measure

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
# DeepSeek V4's linear layers. PEFT can wrap o_a_proj, the routers and the experts only as parameters.
V4_MODULES = " ".join(["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "weights_proj", *MLP])
V4_PARAMETERS = ["o_a_proj.weight", "mlp.gate.weight", "experts.gate_up_proj", "experts.down_proj"]
KINDS = {
    "all": (torch.float32, {"r": 16, "lora_alpha": 32, "target_modules": ATTENTION + MLP}),
    "odd": (
        torch.float16,
        {
            "r": 3,
            "use_rslora": True,
            "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj"],
            "rank_pattern": {r"layers\.1\..*v_proj": 7, "v_proj": 5},
            "alpha_pattern": {"up_proj": 2, "proj": 100},  # the second is no whole name, so it matches none
        },
    ),
    "ends": (torch.bfloat16, {"r": 8, "target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
}


def adapter(base, kind, targets=None, **settings):
    """A folder whose B is not zero: each module's result moves by about a third of its size.

    Whatever else the settings make trainable is moved too.
    """
    if targets:
        settings["target_modules"] = targets if targets == "all-linear" else targets.split()
    return _written(base, kind, json.dumps(settings, sort_keys=True))


@cache
def _written(base, kind, settings):
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    dtype, settings = KINDS[kind][0], KINDS[kind][1] | json.loads(settings)
    torch.manual_seed(len(kind) + settings["r"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))
    for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
        a, b = (x for name, x in layer.named_parameters() if name.startswith("lora_") and x.ndim == 2)
        weight = layer.get_param() if hasattr(layer, "get_param") else layer.weight
        a.data.normal_()
        b.data.normal_(std=weight.std().item() / (3 * layer.scaling["default"] * layer.r["default"] ** 0.5))
    for name, x in model.named_parameters():
        if x.requires_grad and not ("lora_" in name and x.ndim == 2):
            x.data += torch.randn_like(x) * (x.square().mean().sqrt() + 0.01) / 2
    folder = Path(tempfile.mkdtemp(prefix=f"adapter-{kind}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder)
    return folder


def versioned(folder):
    """As the executor would name it to a worker."""
    return folder and Adapter(read_adapter(str(folder)).version, str(folder))


def altered(source, folder, tensors=lambda stored: stored, **settings):
    """A copy with other settings or tensors."""
    config, file = shutil.copytree(source, folder) / "adapter_config.json", "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(tensors(load_file(source / file)), folder / file)
    return folder


class Adapted(Remembering):
    """PEFT on a float base. It cannot wrap a `quantized` one's layers, so there hooks add what its own do."""

    def __init__(self, base, folder, quantized=None):
        super().__init__(quantized or base)
        self.base, self.adapter, self.quantized = base, folder, quantized

    @cache  # noqa: B019
    def model(self, dtype=torch.float32):
        from peft import PeftModel

        base = AutoModelForCausalLM.from_pretrained(self.base, dtype=dtype)
        peft = PeftModel.from_pretrained(base, self.adapter).requires_grad_(False)
        if not self.quantized:
            return peft
        model = super().model(dtype)
        for name, layer in base.named_modules():
            if not hasattr(layer, "lora_A"):
                continue
            changes = {name: layer.get_delta_weight("default")}
            if hasattr(layer, "get_param"):  # a stack of experts
                parts, experts = layer.parameter_name.split("_")[:-1], name.removesuffix(".base_layer")
                changes = {
                    f"{experts}.{number}.{part}_proj": own
                    for number, matrix in enumerate(changes[name])
                    for part, own in zip(parts, matrix.chunk(len(parts)), strict=True)
                }
            for name, change in changes.items():
                model.get_submodule(name).register_forward_hook(
                    lambda _, x, y, change=change: y + (x[0].float() @ change.float().T).to(y.dtype)
                )
        return model


adapted = cache(Adapted)


def assert_adapted(base, samples, quantized=None):
    """`samples` holds lists by adapter folder, None for the base. The base's answer must fail for each."""
    plain = reference(quantized or base)
    for folder, own in samples.items():
        result = measure(adapted(base, folder, quantized) if folder else plain, own)
        print(f"PARITY {Path(quantized or base).name} {folder and folder.name}: {result}")
        assert result.score <= LIMIT, (folder, str(result))
        if folder:
            bases = [type(each)(each.tokens, scores(plain, each)) for each in own]
            assert measure(adapted(base, folder, quantized), bases).score > 3 * LIMIT


def scores(model, sample):
    tokens = torch.tensor(sample.tokens)
    return model.logprobs(sample.tokens[:-1]).gather(1, tokens[1:, None])[-len(sample.logprobs) :, 0].tolist()
