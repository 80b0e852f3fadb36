"""A script that starts the devices. A step may abort the process, so each is printed before it runs."""

import importlib
import json
import sys
from typing import Any

MARK = "doctor-probe "


def emit(**facts: Any) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


def probe(device: str) -> None:
    emit(step="import torch")
    torch: Any = importlib.import_module("torch")  # this imports torch_npu too, if that is installed
    if device == "npu":
        emit(step="import torch_npu")
        torch_npu: Any = importlib.import_module("torch_npu")
        emit(step="list the devices", cann=torch_npu.utils.get_cann_version())
        devices = []
        for index in range(torch.npu.device_count()):
            emit(step=f"start device {index}")
            torch.npu.set_device(index)
            devices.append([torch.npu.get_device_name(index), *torch.npu.mem_get_info(index)])
        if devices:
            emit(step="run an operator")
            torch.ones(2, device="npu").sum().item()
        emit(devices=devices)
    emit(step=None)


if __name__ == "__main__":
    probe(sys.argv[1])
