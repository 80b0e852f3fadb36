"""Run as a script, since any of these steps may abort the process. Each prints a line before it starts."""

import importlib
import json
import sys
from typing import Any

MARK = "doctor-probe "


def tell(**facts: Any) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


def probe(device: str) -> None:
    tell(step="import torch")
    torch: Any = importlib.import_module("torch")  # which imports torch_npu too, if that is installed
    if device == "npu":
        tell(step="import torch_npu")
        torch_npu: Any = importlib.import_module("torch_npu")
        tell(step="list the devices", cann=torch_npu.utils.get_cann_version())
        devices = []
        for index in range(torch.npu.device_count()):
            tell(step=f"start device {index}")
            torch.npu.set_device(index)
            devices.append([torch.npu.get_device_name(index), *torch.npu.mem_get_info(index)])
        if devices:
            tell(step="run an operator")
            torch.ones(2, device="npu").sum().item()
        tell(devices=devices)
    tell(step=None)


if __name__ == "__main__":
    probe(sys.argv[1])
