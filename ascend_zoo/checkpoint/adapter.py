"""Reads a LoRA adapter as PEFT saves it: y += s·B·A·x for each module, and whatever else was trained."""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_zoo.checkpoint.errors import CheckpointError, some
from ascend_zoo.checkpoint.files.folder import read_json
from ascend_zoo.checkpoint.files.stored import in_file
from ascend_zoo.checkpoint.formats.base import fused_name
from ascend_zoo.checkpoint.names import with_own_module_names
from ascend_zoo.hub import download

SETTINGS, TENSORS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# What PEFT's wrappers add to a name. A raw state dict also has the adapter's own name, "default".
WRAPPERS = re.compile(r"^base_model\.model\.|\.(modules_to_save|token_adapter|default)(?=\.|$)")
NAME = re.compile(r"(.+?)\.(lora_.*|(?:base_layer\.)?(?:weight|bias)|[^.]+)")
PARAMETER = re.compile(r"lora_|weight|bias|trainable_tokens")
FACTORS = {"lora_A.weight": "A", "lora_B.weight": "B", "lora_embedding_A": "A", "lora_embedding_B": "B"}
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others alter the base's weights
UNSUPPORTED = {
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
    expert_rank: int | None = None  # of routed experts, if it is less than `rank`
    target_modules: tuple[str, ...] = ()  # if any are given, no other module takes adapters

    def covers(self, module: str) -> bool:
        return not self.target_modules or not spellings(module).isdisjoint(self.target_modules)

    def rank_of(self, module: str) -> int:
        """The highest rank that the module takes. PEFT doubles it for an expert's fused gate and up."""
        if ".experts." not in module:
            return self.rank
        return (self.expert_rank or self.rank) * (2 if module.endswith("gate_up_proj") else 1)


def spellings(module: str) -> set[str]:
    """The ways in which --lora-target-modules may name a module."""
    names = {module, fused_name(module)}
    if ".experts." in module:
        names |= {"experts", *["gate_proj", "up_proj"] * module.endswith("gate_up_proj")}
    return names | {name.rpartition(".")[2] for name in names}


class Factors(NamedTuple):
    a: Tensor  # [r, inputs]
    b: Tensor  # [outputs, r], times s


class AdapterFile(NamedTuple):
    factors: dict[str, Factors]  # by module, in float32
    others: dict[str, dict[str, Tensor]]  # each module's other tensors, such as "weight" and "bias"

    @property
    def version(self) -> int:
        """A positive number that identifies the tensors, wherever they are stored."""
        digest, factors = hashlib.sha256(), {module: each._asdict() for module, each in self.factors.items()}
        for module, tensors in [*sorted(factors.items()), *sorted(self.others.items())]:
            for name, tensor in sorted(tensors.items()):
                digest.update(f"{module}.{name}{tensor.shape}".encode())
                digest.update(tensor.float().contiguous().numpy().data)
        return 1 + int(digest.hexdigest()[:15], 16)


def locate(path: str) -> Path:
    """The file of tensors, in a local folder or else in a repository on the hub."""
    folder = Path(path).expanduser()
    on_hub = not (folder.exists() or folder.is_absolute() or path.startswith("."))
    for name in TENSORS:
        folder = download(path, [SETTINGS, name]) if on_hub else folder
        if (folder / SETTINGS).is_file() and (folder / name).is_file():
            return folder / name
    missing = TENSORS[0] if (folder / SETTINGS).is_file() else SETTINGS
    raise CheckpointError(f"there is no {missing}; give a folder that PEFT's save_pretrained wrote")


def refuse_variants(settings: dict[str, Any]) -> None:
    faults = [f"{meaning} ({key})" for key, meaning in UNSUPPORTED.items() if settings.get(key)]
    if str(kind := settings.get("peft_type", "LORA")).upper() != "LORA":
        faults.append(f"peft_type = {kind!r}, not 'LORA'")
    if (init := settings.get("init_lora_weights", True)) not in PLAIN_INITS:
        faults.append(f"init_lora_weights = {init!r}")
    if faults:
        raise CheckpointError(f"it uses {some(faults)}; train plain LoRA, or merge it into the base")


def setting(settings: dict[str, Any], module: str, key: str, patterns: str) -> Any:
    """A pattern's key matches a dotted suffix of the module's name, and the first match wins."""
    found = (v for k, v in (settings.get(patterns) or {}).items() if re.match(rf"(.*\.)?({k})$", module))
    if type(value := next(found, settings.get(key, 8))) not in (int, float):
        raise CheckpointError(f"{key} in {SETTINGS} is {value!r}; write a number, unquoted")
    return value


def read_adapter(path: str) -> AdapterFile:
    file = locate(path)
    settings = read_json(file.with_name(SETTINGS))
    refuse_variants(settings)
    modules: dict[str, dict[str, Tensor]] = {}
    for name, stored in in_file(file).items():
        found = NAME.fullmatch(WRAPPERS.sub("", name))
        # A module that was saved whole has its buffers too, and those may be integers.
        if not found or ("F" not in stored.kind and PARAMETER.search(found[2])):
            raise CheckpointError(
                f"{name} is no weight of a module; train plain LoRA, or merge it into the base"
            )
        if ".original_module." not in name:
            modules.setdefault(found[1], {})[FACTORS.get(found[2], found[2])] = stored.read()
    if not modules:
        raise CheckpointError(f"{file.name} holds no LoRA factors; save it again")
    factors: dict[str, Factors] = {}
    for module, tensors in modules.items():
        if tensors.keys() & {"A", "B"}:
            factors |= take_factors(settings, module, tensors)
        if "trainable_tokens_delta" in tensors:
            tensors["token_ids"] = trained_tokens(settings, module)
        if module.endswith("embed_tokens") and "weight" in tensors and not settings.get("modules_to_save"):
            tensors["base_layer.weight"] = tensors.pop("weight")  # it replaces the base's own, not a copy
    others = {module: tensors for module, tensors in modules.items() if tensors}
    return AdapterFile(with_own_module_names(factors), with_own_module_names(others))


def take_factors(
    settings: dict[str, Any], module: str, tensors: dict[str, Tensor]
) -> Iterator[tuple[str, Factors]]:
    """Remove A and B from a module's tensors, and scale B by alpha / r, or by alpha / √r."""
    a, b = (tensors.pop(name, torch.empty(0)).float() for name in "AB")
    if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
        raise CheckpointError(f"{module} lacks a matching lora_A and lora_B; save it again")
    if settings.get("use_dora") and not any("lora_magnitude_vector" in name for name in tensors):
        raise CheckpointError(f"{SETTINGS} says DoRA, but {module} has no magnitude vector; save it again")
    if settings.get("lora_bias") and "lora_B.bias" not in tensors:
        raise CheckpointError(f"{SETTINGS} says lora_bias, but {module} has no such bias; save it again")
    stacked = stacked_parameter(settings, module)
    rank = setting(settings, stacked or module, "r", "rank_pattern")
    if len(a) % rank if stacked else len(a) != rank:
        raise CheckpointError(f"{module} has rank {len(a)}, but {SETTINGS} says {rank}; save it again")
    alpha = setting(settings, stacked or module, "lora_alpha", "alpha_pattern")
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    if "lora_B.bias" in tensors:
        tensors["lora_B.bias"] = tensors["lora_B.bias"].float() * scale
    if not stacked:
        yield module, Factors(a, b * scale)
        return
    experts, _, name = stacked.rpartition(".")
    pairs = zip(a.split(rank), (b * scale).unflatten(1, (rank, -1)).unbind(2), strict=True)
    yield from ((f"{experts}.{number}.{name}", Factors(*pair)) for number, pair in enumerate(pairs))


def stacked_parameter(settings: dict[str, Any], module: str) -> str | None:
    """Which of transformers 5's stacks of experts these factors are for, if any. The file does not say.

    PEFT wraps the experts once for each targeted stack, gate_up_proj first, so of two that is `base_layer`.
    """
    experts = module.removesuffix(".base_layer")
    if not experts.endswith(".experts"):
        return None
    targets = settings.get("target_parameters") or ()
    stacks = [f"{experts}.gate_up_proj", f"{experts}.down_proj"]
    stacks = [stack for stack in stacks if any(f".{stack}".endswith(f".{target}") for target in targets)]
    if len(stacks) < 1 + (module != experts):
        raise CheckpointError(f"target_parameters in {SETTINGS} does not explain {module}; save it again")
    return stacks[-1] if module == experts else stacks[0]


def trained_tokens(settings: dict[str, Any], module: str) -> Tensor:
    """trainable_token_indices is a list for the embedding, or has a list for each module."""
    indices = settings["trainable_token_indices"]
    if isinstance(indices, dict):
        indices = next(own for name, own in indices.items() if module.endswith(name))
    return torch.tensor(indices)
