"""The arguments that vLLM acts on before any other hook of ours sees them."""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.files.folder import check_folder

# vLLM's configuration cannot tell these flags' defaults from the same values given by the user.
NOTED = {
    "--all2all-backend",
    "--data-parallel-size-local",
    "--ignore-patterns",
    "--linear-backend",
    "--moe-backend",
    "--tensor-parallel-size",
    "--tokenizer-mode",
}


class NotingAction(Action):
    """Stores a flag's value, and adds the flag to `given_flags` in --additional-config, which reaches us."""

    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: Any = None) -> None:
        given = {
            *namespace.additional_config.get("given_flags", ()),
            *NOTED.intersection(self.option_strings),
        }
        setattr(namespace, self.dest, values)
        if given:
            namespace.additional_config = {**namespace.additional_config, "given_flags": sorted(given)}


def adapt_parser(parser: ArgumentParser) -> None:
    for action in parser._actions:
        if action.dest == "additional_config" or NOTED.intersection(action.option_strings):
            action.__class__ = NotingAction
        if action.dest in ("model_tag", "model"):
            action.type = checked_model
        elif action.dest == "hf_overrides" and callable(action.type):
            action.type = partial(with_yarn_length, action.type)
        elif action.dest == "middleware":
            action.default = [*action.default, "ascend_zoo.plugin.frontend.shutdown.BoundedShutdown"]


def checked_model(name: str) -> str:
    try:
        check_folder(Path(name))
    except CheckpointError as error:
        raise ArgumentTypeError(str(error)) from error
    return name


def with_yarn_length(read: Callable[[str], Any], text: str) -> Any:
    """Older vLLM releases took the length that YaRN reaches for the model's, and launches rely on that."""
    overrides = read(text)
    for key in ("rope_parameters", "rope_scaling") if isinstance(overrides, dict) else ():
        match rope := overrides.get(key):
            case {"factor": int(factor) | float(factor), "original_max_position_embeddings": int(length)}:
                if rope.get("rope_type", rope.get("type")) == "yarn":
                    overrides.setdefault("max_position_embeddings", int(factor * length))
    return overrides
