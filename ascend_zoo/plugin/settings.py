"""The keys of --additional-config, read in this one typed place."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ascend_zoo.checkpoint.formats import Fp8Weights


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    fp8_weights: Fp8Weights = "int8"

    @classmethod
    def read(cls, additional_config: Any) -> "Settings":
        try:
            return cls.model_validate(additional_config or {})
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(
                f"--additional-config {faults}. Its keys are {', '.join(cls.model_fields)}."
            ) from None
