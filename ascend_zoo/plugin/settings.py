"""The keys of --additional-config, read in this one typed place."""

import os
import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from ascend_zoo.checkpoint.formats import Fp8Weights
from ascend_zoo.kernels.host import TWINS
from ascend_zoo.plugin.migration import honoured, nearest
from ascend_zoo.runtime.trial.rehearsal import GRAPH


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Scheduling(Section):
    enabled: bool = False  # prefills go first, in steps of their own


class TorchairGraphs(Section):
    enabled: bool = False
    graph_batch_sizes: list[PositiveInt] = []


class Settings(Section):
    fp8_weights: Fp8Weights = "int8"
    plain_ops: list[str] = []  # operators to replace by their composed forms, without a trial
    trusted_ops: list[str] = []  # operators to keep, without a trial
    enable_flashcomm1: bool = Field(
        default_factory=lambda: os.environ.get("VLLM_ASCEND_ENABLE_FLASHCOMM1") or False,
        validate_default=True,
    )
    enable_sparse_c8: bool | None = None  # the default of the next two
    enable_sparse_sfa_c8: bool | None = None
    enable_sparse_li_c8: bool | None = None
    ascend_scheduler_config: Scheduling = Scheduling()
    torchair_graph_config: TorchairGraphs = TorchairGraphs()

    @property
    def int8_caches(self) -> list[str]:
        halves = {"latents": self.enable_sparse_sfa_c8, "keys": self.enable_sparse_li_c8}
        return [part for part, on in halves.items() if (self.enable_sparse_c8 if on is None else on)]

    @field_validator("plain_ops", "trusted_ops")
    @classmethod
    def known_operators(cls, names: list[str], info: ValidationInfo) -> list[str]:
        known = [*TWINS, GRAPH] if info.field_name == "trusted_ops" else list(TWINS)
        for name in names:
            if name not in known:
                raise ValueError(f"no operator is called {name!r}; the nearest is {nearest(name, known)}")
        return names

    @classmethod
    def read(cls, additional_config: Any) -> "Settings":
        """Other keys are left out here, and reported at start-up by `migration.review_keys`."""
        try:
            return cls.model_validate(honoured(additional_config or {}, cls.model_fields))
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(f"--additional-config {faults}.") from None


def on_command_line(flag: str) -> bool:
    """vLLM's configuration cannot tell a default from the same value given by the user."""
    words = [part for word in sys.argv for part in word.split("=", 1)]
    serving = words[1:2] == ["serve"]
    if serving and "--config" in words:  # vLLM has already read this file
        words += [
            f"--{key}" for key in yaml.safe_load(Path(words[words.index("--config") + 1]).read_bytes()) or ()
        ]
    # vLLM's parser takes the start of a flag for the flag, unless that start is a flag itself.
    starts = (
        {flag[:end] for end in range(3, len(flag))} - {"--tokenizer", "--data-parallel-size"}
        if serving
        else set()
    )
    return not {flag, *starts}.isdisjoint(word.replace("_", "-") for word in words)
