"""compressed-tensors, as llm-compressor writes it. Only int8 weights under int8 activations are read."""

import re
from collections.abc import Iterable
from typing import Any

from ascend_zoo.checkpoint.errors import CheckpointError, unsupported
from ascend_zoo.checkpoint.formats.base import Format

Group = dict[str, Any]


class CompressedTensors(Format):
    changed_inputs = "unknown"

    def __init__(self, settings: dict[str, Any]) -> None:
        if settings.get("format") != "int-quantized":
            raise unsupported(f"The compressed-tensors format {settings.get('format')!r}")
        sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        for key in ("kv_cache_scheme", "transform_config", *["sparsity_config"] * sparse):
            if settings.get(key):
                raise unsupported(f"compressed-tensors with a {key}")
        self.ignored: list[str] = settings.get("ignore") or []
        self.groups: dict[str, Group] = settings.get("config_groups") or {}
        for name, group in self.groups.items():
            if not group.get("targets"):
                raise unsupported(f"compressed-tensors without targets in {name}")
            inputs = group.get("input_activations") or {}
            by_token = {"strategy": ("token",), "symmetric": (True,), "dynamic": (True,)}
            check(name, group, "weights", strategy=("channel", "tensor"), symmetric=(True,))
            check(name, group, "input_activations", **by_token if inputs.get("dynamic") else STATIC)
            if group.get("output_activations"):
                raise unsupported(f"compressed-tensors with output_activations in {name}")

    def group(self, layer: str) -> Group | None:
        """The layer's config group. One that targets it by name wins over one that targets "Linear"."""
        if matches(layer, self.ignored):
            return None
        named = (group for group in self.groups.values() if matches(layer, group["targets"]))
        general = (group for group in self.groups.values() if "Linear" in group["targets"])
        return next(named, None) or next(general, None)

    def setting(self, layer: str, part: str, key: str) -> Any:
        group = self.group(layer)
        assert group is not None
        return (DEFAULTS | group[part])[key]

    def scheme(self, layer: str) -> str:
        if self.group(layer) is None:
            return "FLOAT"
        return "W8A8_DYNAMIC" if self.setting(layer, "input_activations", "dynamic") else "W8A8"

    def has_one_scale(self, layer: str) -> bool:
        return self.setting(layer, "weights", "strategy") == "tensor"

    def has_zero_point(self, layer: str) -> bool:
        return not self.setting(layer, "input_activations", "symmetric")


DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False, "strategy": "tensor"}
STATIC = {"strategy": ("tensor",)}


def check(name: str, group: Group, part: str, **allowed: tuple[object, ...]) -> None:
    if not group.get(part):
        raise unsupported(f"compressed-tensors without quantized {part} in {name}")
    for key, values in {"num_bits": (8,), "type": ("int",), **allowed}.items():
        if (found := (DEFAULTS | group[part])[key]) not in values:
            raise unsupported(f"compressed-tensors with {part}.{key} = {found!r} in {name}")


def matches(layer: str, patterns: Iterable[str]) -> bool:
    try:
        return any(re.match(p[3:], layer) if p.startswith("re:") else p == layer for p in patterns)
    except re.error as error:
        raise CheckpointError(f"config.json has a bad pattern {error.pattern!r} ({error}); mend it") from None
