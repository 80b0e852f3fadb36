"""A LoRA adapter as PEFT saves it: y += s·B·A·x for each module that it names."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ascend_zoo.checkpoint.errors import CheckpointError, some
from ascend_zoo.checkpoint.files.folder import open_weights, read_json
from ascend_zoo.checkpoint.formats.base import Format
from ascend_zoo.hub import download

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
TABLE = re.compile(r".*\.(embed_tokens|lm_head)\.(base_layer\.)?weight")  # PEFT may save these whole
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others alter the base's weights
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "target_parameters": "factors for routed experts",
    "trainable_token_indices": "fully trained tokens",
    "lora_bias": "trained biases",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}


class LoraLimits(NamedTuple):
    max_loras: int  # adapters on the device, and so in one step
    rank: int
    max_cpu_loras: int  # adapters in host memory
    fully_sharded: bool = False


class Factors(NamedTuple):
    a: Tensor  # [r, inputs]
    b: Tensor  # [outputs, r], times s


class AdapterFile(NamedTuple):
    factors: dict[str, Factors]  # by module, in float32
    tables: dict[str, Tensor]  # "embed_tokens" and "lm_head", if it holds them whole

    @property
    def version(self) -> int:
        """A positive number that identifies the factors, wherever they are stored."""
        digest = hashlib.sha256()
        for module, factors in sorted(self.factors.items()):
            digest.update(f"{module}{[factor.shape for factor in factors]}".encode())
            for factor in factors:
                digest.update(factor.contiguous().numpy().data)
        return 1 + int(digest.hexdigest()[:15], 16)


def locate(path: str) -> Path:
    """A local folder, or else a repository on the hub."""
    folder = Path(path).expanduser()
    if not (folder.exists() or folder.is_absolute() or path.startswith(".")):
        folder = download(path, [SETTINGS, TENSORS])
    for name in (SETTINGS, TENSORS):
        if not (folder / name).is_file():
            raise CheckpointError(f"there is no {name}; give a folder that PEFT's save_pretrained wrote")
    return folder


def refuse_variants(settings: dict[str, Any]) -> None:
    faults = [f"{meaning} ({key})" for key, meaning in UNSUPPORTED.items() if settings.get(key)]
    for key, plain in (("peft_type", ("LORA",)), ("bias", ("none",)), ("init_lora_weights", PLAIN_INITS)):
        if settings.get(key, plain[0]) not in plain:
            faults.append(f"{key} = {settings[key]!r}")
    if faults:
        raise CheckpointError(f"it uses {some(faults)}; train plain LoRA, or merge it into the base")


def scale(settings: dict[str, Any], module: str, rank: int) -> float:
    """alpha / r, or alpha / √r. A pattern's key matches a dotted suffix of the name, and the first wins."""

    def setting(key: str, patterns: str) -> float:
        found = (v for k, v in (settings.get(patterns) or {}).items() if re.match(rf"(.*\.)?({k})$", module))
        return next(found, settings.get(key, 8))

    if (declared := setting("r", "rank_pattern")) != rank:
        raise CheckpointError(f"{module} has rank {rank}, but {SETTINGS} says {declared}; save it again")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def read_adapter(path: str, max_rank: int) -> AdapterFile:
    folder = locate(path)
    settings = read_json(folder / SETTINGS)
    refuse_variants(settings)
    with open_weights(folder / TENSORS) as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    tables = {found[1]: tensors.pop(name) for name in list(tensors) if (found := TABLE.fullmatch(name))}

    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := FACTOR.fullmatch(name)) or tensor.ndim != 2 or not tensor.is_floating_point():
            raise CheckpointError(f"{name} is no LoRA factor; train plain LoRA, or merge it into the base")
        pairs.setdefault(match[1], {})[match[2] or match[3]] = tensor.float()
    if not pairs:
        raise CheckpointError(f"{TENSORS} holds no LoRA factors; save it again")
    factors = {}
    for module, pair in pairs.items():
        if len(pair) != 2 or (rank := len(pair["A"])) != pair["B"].shape[1]:
            raise CheckpointError(f"{module} lacks a matching lora_A and lora_B; save it again")
        if rank > max_rank:
            raise CheckpointError(f"{module} has rank {rank}; raise --max-lora-rank from {max_rank}")
        factors[module] = Factors(pair["A"], pair["B"] * scale(settings, module, rank))
    return AdapterFile(factors, tables)


def for_base(factors: dict[str, Factors], base: Format) -> dict[str, Factors]:
    """Smoothing turned each W into diag(outputs)·W·diag(inputs), so B·A must change in the same way."""
    if base.changed_inputs is None:
        return factors
    if base.changed_inputs == "unknown":
        raise CheckpointError(
            "the base's files do not say whether it was smoothed when it was quantized, which would make the "
            """answers wrong. If it was not, add "unsmoothed_base": true to --additional-config; """
            "otherwise make the base with `ascend-zoo quantize`"
        )
    if base.smooth_scales is None:
        raise CheckpointError(
            f"the base was {base.changed_inputs} when it was quantized, so its layers no longer get the "
            "inputs that the adapter knows; serve the float base, or make the base with `ascend-zoo "
            "quantize`, whose Llama and Qwen recipes keep their smoothing scales"
        )
    with open_weights(base.smooth_scales) as file:
        scales = {name: file.get_tensor(name) for name in file.offset_keys()}

    def scaled(matrix: Tensor, name: str) -> Tensor:
        """A factor of the wrong shape stays unscaled, and `LowRank.arrange` refuses it later."""
        return matrix * scales[name] if name in scales and len(scales[name]) == matrix.shape[1] else matrix

    return {
        module: Factors(scaled(a, f"{module}.inputs"), scaled(b.T, f"{module}.outputs").T)
        for module, (a, b) in factors.items()
    }
