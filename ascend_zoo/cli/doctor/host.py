"""Checks the host's versions, devices and environment. Nothing here imports torch, which may be broken."""

import json
import os
import platform
import re
import runpy
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from ascend_zoo.cli.doctor import probe
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.hub import uses_modelscope
from ascend_zoo.plugin import choice

GIB = 1 << 30
LOWEST_CANN, LOWEST_DRIVER = (9, 1), (25, 5)
DRIVER = Path("/usr/local/Ascend/driver/version.info")
SHARED_MEMORY = Path("/dev/shm")
PROBE_SECONDS = 300
SET_ENV = "source /usr/local/Ascend/ascend-toolkit/set_env.sh"
REINSTALL = "Install ascend-zoo[npu] afresh beside a CPU build of torch, as `make setup NPU=1` does."
OPERATORS_REMEDY = "Install CANN's operator package for this chip, of the same release as the toolkit."
DRIVER_REMEDY = (
    "Check the driver with `npu-smi info`, that this user may open /dev/davinci*, and that a container is "
    "given the devices and the driver (docs/install.md)."
)


class Machine(NamedTuple):
    """What a launch is planned for. Without devices it is this host's CPU."""

    chip: str = ""
    devices: int = 0
    memory: int = 0  # of one device
    free: tuple[int, ...] = ()  # of each device, if they are this host's own
    cann: str | None = None

    @property
    def is_npu(self) -> bool:
        return bool(self.free)


# The hosts that --hardware names. The memory is what torch_npu reports for a 64 GiB device.
PLANNED = {"a2": Machine("Ascend910B", 8, 65452113920), "a3": Machine("Ascend910_93", 16, 65452113920)}


def assume_hardware(hardware: str, report: Report) -> Machine:
    """Plan for another host, ignoring this one's devices, torch_npu and vllm-ascend."""
    os.environ.update({choice.VARIABLE: "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]  # transformers would import it
    entries = metadata.entry_points(group="vllm.general_plugins")
    plugins = [entry.name for entry in entries if not entry.value.startswith("vllm_ascend")]
    os.environ["VLLM_PLUGINS"] = ",".join(["ascend_zoo", *plugins])
    machine = PLANNED[hardware]
    devices = f"{machine.devices} {hardware.upper()} devices, each with {machine.memory / GIB:.2f} GiB usable"
    report.note("host", "devices", f"Planning for hosts of {devices}. This machine is not examined.")
    return machine


def stay_offline() -> None:
    """Call it before importing vLLM. Without an address, vLLM would find one by connecting a socket."""
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="INFO")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if uses_modelscope():  # ModelScope has no offline mode, so files.py reads its cache directly
        os.environ["VLLM_USE_MODELSCOPE"] = "false"


def examine(report: Report) -> Machine | None:
    """Check this host and describe it. Returns None if nothing can be served here."""
    device = os.environ.get(choice.VARIABLE) or ("npu" if choice.is_ascend_host() else "cpu")
    report.ok("host", "system", f"{platform.platform()}, Python {platform.python_version()}")
    check_packages(report, device)
    check_plugins(report)
    check_network_and_shm(report)
    if device == "npu":
        check_ascend_files(report)
    facts = run_probe(device) if find_spec("torch_npu") else {}
    if facts.get("step"):
        explain_probe(report, facts, device)
    if device == "npu":
        machine = check_devices(report, facts) if "devices" in facts else None
    else:
        machine = check_without_npu(report) if report.passed else None
    return machine if report.passed else None


def version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def check_packages(report: Report, device: str) -> None:
    wanted = {each.name: each.specifier for each in map(Requirement, metadata.requires("ascend-zoo") or ())}
    report.ok("host", "ascend-zoo", str(version("ascend-zoo")))
    for package in ("vllm", "torch", "transformers", *["torch-npu"] * (device == "npu")):
        if not (found := version(package)):
            report.fail("host", package, "It is not installed.", REINSTALL)
        elif package == "torch-npu" and found.split(".")[:2] != str(version("torch")).split(".")[:2]:
            text = f"{found} was built for another torch than {version('torch')}."
            report.fail("host", package, text, REINSTALL)
        elif package in wanted and not wanted[package].contains(found, prereleases=True):
            text = f"{found} is installed, and ascend-zoo asks for {wanted[package]}."
            report.warn("host", package, text, REINSTALL)
        else:
            report.ok("host", package, found + " (a CUDA build)" * (package == "torch" and is_cuda_build()))


def is_cuda_build() -> bool:
    """Read from torch/version.py, since PyPI's CUDA wheel has no +cu suffix in its version."""
    spec = find_spec("torch")
    if not (spec and spec.origin):
        return False
    return bool(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def check_plugins(report: Report) -> None:
    if found := version("vllm-ascend"):
        text = f"vllm-ascend {found} is installed too. "
        text += "vLLM takes one platform plugin, and that one patches it."
        report.fail("host", "vllm-ascend", text, "Run `pip uninstall vllm-ascend`, or use a new environment.")
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and not {"ascend_zoo", "ascend_zoo_models"} <= set(allowed.split(",")):
        remedy = "Unset it, or add ascend_zoo,ascend_zoo_models."
        report.fail("host", "VLLM_PLUGINS", f"VLLM_PLUGINS={allowed} leaves this plugin out.", remedy)
    if uses_modelscope() and not find_spec("modelscope"):
        text = "VLLM_USE_MODELSCOPE is set, and modelscope is not installed."
        report.fail("host", "modelscope", text, "Run `pip install modelscope`, or unset the variable.")


def check_network_and_shm(report: Report) -> None:
    interfaces = [name for _, name in socket.if_nameindex()]
    for name in set(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")) - {"", *interfaces}:
        text = f"GLOO_SOCKET_IFNAME names {name}, which this host does not have."
        report.fail("host", "network", text, f"Set it to one of {', '.join(interfaces)}.")
    if SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(SHARED_MEMORY).free) < GIB // 2:
        text = f"{SHARED_MEMORY} has {free >> 20} MiB free, and vLLM's queues between ranks live there."
        report.warn("host", "shared memory", text, "For several devices, give the container --shm-size 1g.")


def recorded_version(*files: Path) -> str | None:
    for file in files:
        with suppress(OSError):
            if found := re.search(r"^version=(\S+)", file.read_text(errors="replace"), re.I | re.M):
                return found[1]
    return None


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_ascend_files(report: Report) -> None:
    """Check the driver, CANN and the visible devices from files and variables, without torch_npu."""
    if not (driver := recorded_version(DRIVER)):
        report.note("host", "driver", f"Its version is unknown, as there is no {DRIVER}.")
    elif release(driver) < LOWEST_DRIVER:
        text = f"{driver} is older than any that CANN 9.1 lists."
        report.warn("host", "driver", text, "If an operator fails its trial, install driver 25.5 or later.")
    else:
        report.ok("host", "driver", driver)
    if home := os.environ.get("ASCEND_HOME_PATH"):
        parts = (Path(home, part, "version.info") for part in ("opp", "compiler", "runtime"))
        cann = recorded_version(*Path(home).glob("*-linux/ascend_toolkit_install.info"), *parts)
        if not cann:
            report.note("host", "CANN", f"No file in {home} gives its version.")
        elif release(cann) < LOWEST_CANN:
            remedy = "Install CANN 9.1.0 or later, with the operator package for this chip."
            report.fail("host", "CANN", f"{cann} in {home} is too old.", remedy)
        else:
            report.ok("host", "CANN", f"{cann} in {home}")
    else:
        report.fail("host", "CANN", "ASCEND_HOME_PATH is not set.", f"Install CANN, and run `{SET_ENV}`.")
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is not None and not is_ascending(visible):
        text = f"ASCEND_RT_VISIBLE_DEVICES={visible} is not a list of device numbers in ascending order."
        report.fail("host", "devices", text, "Write it like 0,1,2,3, or unset it.")


def is_ascending(text: str) -> bool:
    names = [name.strip() for name in text.split(",")]
    return all(map(str.isdecimal, names)) and list(map(int, names)) == sorted(set(map(int, names)))


def run_probe(device: str) -> dict[str, Any]:
    """Run probe.py and merge its output. If it ended early, `step` says where and `error` says why."""
    command = [sys.executable, "-P", probe.__file__, device]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS)
        printed, stderr = result.stdout, result.stderr.decode(errors="replace")
        error = error_messages(stderr) or f"it ended with status {result.returncode}"
    except subprocess.TimeoutExpired as timeout:
        printed, error = timeout.stdout or b"", f"it did not end in {PROBE_SECONDS} s"
    facts: dict[str, Any] = {"step": "start Python", "error": error}
    for line in printed.decode(errors="replace").splitlines():
        if line.startswith(probe.MARK):
            facts |= json.loads(line.removeprefix(probe.MARK))
    return facts


def error_messages(log: str) -> str:
    """The messages of a chain of exceptions, or of an abort, without the frames between them."""
    messages = re.findall(r"^\s*((?:[\w.]+Error:|what\(\):).*)", log, re.M) or log.strip().splitlines()[-1:]
    return " ".join(dict.fromkeys(messages))[:1000]


def explain_probe(report: Report, facts: dict[str, Any], device: str) -> None:
    step, error = facts["step"], facts["error"]
    if not step.startswith("import"):
        remedy = OPERATORS_REMEDY if step == "run an operator" else DRIVER_REMEDY
        if re.search(r"No module named|code is 500001", error):
            remedy = f"CANN runs Python modules of its own, which need the `npu` extra. {REINSTALL}"
        report.fail("host", "devices", f"torch_npu cannot {step}: {error}", remedy)
        return
    causes, remedies = [], []
    if re.search(r"lib(ascend_hal|drvdsmi_host|c_sec)", error):
        causes.append("The driver's libraries are not found.")
        remedies.append(DRIVER_REMEDY)
    elif "ASCEND_HOME_PATH" not in os.environ or "cannot open shared object" in error:
        causes.append("torch imports torch_npu whenever that is installed, and torch_npu needs CANN.")
        unneeded = " If this host has no NPU, run `pip uninstall torch-npu`." * (device != "npu")
        remedies.append(f"Install CANN, and run `{SET_ENV}`.{unneeded}")
    if is_cuda_build():
        causes.append("This torch is PyPI's CUDA build, beside which torch_npu aborts.")
        remedies.append(REINSTALL)
    text = " ".join([f"`{step}` fails.", *causes, f"The error: {error}"])
    report.fail("host", "torch-npu", text, " ".join(remedies) or REINSTALL)


def check_devices(report: Report, facts: dict[str, Any]) -> Machine | None:
    if not facts["devices"]:
        remedy = f"{DRIVER_REMEDY} ASCEND_RT_VISIBLE_DEVICES must name devices that exist."
        report.fail("host", "devices", "torch_npu finds none.", remedy)
        return None
    names, free, totals = zip(*facts["devices"], strict=True)
    machine = Machine(names[0], len(names), min(totals), free, facts["cann"])
    text = f"{len(names)} × {names[0]}, {machine.memory / GIB:.2f} GiB each"
    text += f", at least {min(free) / GIB:.2f} free"
    if names[0].startswith(tuple(planned.chip for planned in PLANNED.values())):
        report.ok("host", "devices", text)
    else:
        report.fail("host", "devices", f"{text}. That is not an Atlas A2 or A3.", "Use an A2 or A3 host.")
    return machine


def check_without_npu(report: Report) -> Machine | None:
    device = choice.wanted_device()
    if device == "cpu":
        report.note("host", "devices", "No NPU is in use, so a server would run on the CPU, with the twins.")
        return Machine()
    state = "leaves vLLM to its own platform" if device == "off" else "names no device"
    remedy = f"Set {choice.VARIABLE} to npu or cpu, or plan for an Ascend host with --hardware."
    report.fail("host", "devices", f"The choice of device is {device!r}, which {state}.", remedy)
    return None
