"""Which device to run on: ASCEND_ZOO_DEVICE, or else what the host has."""

import importlib
import importlib.util
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

VARIABLE = "ASCEND_ZOO_DEVICE"
DEVICE_FILES = Path("/dev")


def is_ascend_host() -> bool:
    """True with NPU device files. Also true with CANN and torch_npu, so that missing devices are reported."""
    if any(DEVICE_FILES.glob("davinci[0-9]*")):
        return True
    return "ASCEND_HOME_PATH" in os.environ and importlib.util.find_spec("torch_npu") is not None


def another_platform_works() -> bool:
    """Whether one of vLLM's own platforms, or another plugin's, finds its hardware."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import load_plugins_by_group

    detectors = builtin_platform_plugins | load_plugins_by_group("vllm.platform_plugins")
    detectors.pop("ascend_zoo", None)
    for detect in detectors.values():
        with suppress(Exception):  # as in vLLM, a detector that fails has found nothing
            if detect():
                return True
    return False


@cache
def wanted_device() -> str:
    if chosen := os.environ.get(VARIABLE):
        return chosen
    if is_ascend_host():
        return "npu"
    return "off" if another_platform_works() else "cpu"


def usable_device() -> str:
    """The wanted device, or an error with the remedy. An Ascend host never falls back to its CPU."""
    device = wanted_device()
    if device not in ("npu", "cpu"):
        raise RuntimeError(f"{VARIABLE}={device} is not a device; set it to npu, cpu or off")
    if device == "npu":
        require_npu()
    return device


def require_npu() -> None:
    way_out = f"To run on the CPU instead, set {VARIABLE}=cpu."
    try:
        torch_npu: Any = importlib.import_module("torch_npu")
    except Exception as error:
        raise RuntimeError(
            f"An Ascend NPU is wanted, but torch_npu does not import ({error}). Install the `npu` extra "
            f"beside a CPU build of torch, as `make setup NPU=1` does, and source CANN's set_env.sh first. "
            f"{way_out}"
        ) from error
    if not torch_npu.npu.device_count():
        raise RuntimeError(
            "An Ascend NPU is wanted, but torch_npu finds none. Check the driver with `npu-smi info`, "
            f"ASCEND_RT_VISIBLE_DEVICES, and that a container is given /dev/davinci*. {way_out}"
        )
