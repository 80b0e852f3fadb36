"""The keys of --additional-config, read in this one typed place."""

import os
import sys
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ascend_zoo.checkpoint.formats import Fp8Weights


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    fp8_weights: Fp8Weights = "int8"
    enable_flashcomm1: bool = Field(
        default_factory=lambda: os.environ.get("VLLM_ASCEND_ENABLE_FLASHCOMM1") or False,
        validate_default=True,
    )
    eplb_config: dict[str, Any] | None = None  # accepted with a warning

    @classmethod
    def read(cls, additional_config: Any) -> "Settings":
        try:
            return cls.model_validate(additional_config or {})
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(
                f"--additional-config {faults}. Its keys are {', '.join(cls.model_fields)}."
            ) from None


def on_command_line(flag: str) -> bool:
    """vLLM's configuration cannot tell a default from the same value given by the user."""
    return any(word.replace("_", "-").partition("=")[0] == flag for word in sys.argv)
