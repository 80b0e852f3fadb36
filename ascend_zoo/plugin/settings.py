"""The keys of --additional-config, read in this one typed place."""

import os
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from ascend_zoo.checkpoint.formats import Fp8Weights
from ascend_zoo.kernels.host import TWINS


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Scheduling(Section):
    enabled: bool = False  # prefills go first, in steps of their own


class TorchairGraphs(Section):
    enabled: bool = False
    graph_batch_sizes: list[PositiveInt] = []


class Settings(Section):
    fp8_weights: Fp8Weights = "int8"
    plain_ops: list[str] = []
    enable_flashcomm1: bool = Field(
        default_factory=lambda: os.environ.get("VLLM_ASCEND_ENABLE_FLASHCOMM1") or False,
        validate_default=True,
    )
    ascend_scheduler_config: Scheduling = Scheduling()
    torchair_graph_config: TorchairGraphs = TorchairGraphs()
    eplb_config: dict[str, Any] | None = None  # accepted with a warning

    @field_validator("plain_ops")
    @classmethod
    def known_operators(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in TWINS:
                raise ValueError(f"no operator is called {name!r}; the nearest is {nearest(name, TWINS)}")
        return names

    @classmethod
    def read(cls, additional_config: Any) -> "Settings":
        try:
            return cls.model_validate(additional_config or {})
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(
                f"--additional-config {faults}. Its keys are {', '.join(cls.model_fields)}."
            ) from None


def nearest(name: str, known: Iterable[str]) -> str:
    return get_close_matches(name[:200], list(known), n=1, cutoff=0)[0]


def on_command_line(flag: str) -> bool:
    """vLLM's configuration cannot tell a default from the same value given by the user."""
    return any(word.replace("_", "-").partition("=")[0] == flag for word in sys.argv)
