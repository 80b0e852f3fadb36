"""doctor on hosts that are broken in the known ways. Stand-in packages on the path play the faults."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from ascend_zoo.cli.doctor import host
from ascend_zoo.cli.doctor.report import Report
from tests.cli.doctor.reading import failures, found
from tests.support.miniatures import miniature
from tests.support.paths import ROOT, VIRTUAL_NPU

COMMAND = [Path(sys.executable).with_name("ascend-zoo"), "doctor"]
TORCH = """
import torch_npu
from types import SimpleNamespace
import numpy
ones = lambda size, device: {ones}
npu = SimpleNamespace(
    device_count=lambda: {count}, set_device={start}, get_device_name=lambda _: {chip!r},
    mem_get_info=lambda index: ((60 - index) << 30, 61 << 30),
)
"""
WORKING = "from types import SimpleNamespace\nutils = SimpleNamespace(get_cann_version=lambda: '9.2.1')"
NO_CANN = "raise ImportError('libhccl.so: cannot open shared object file: No such file or directory')"


def install(folder, name, version, code=None):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: {version}\n")
    if code is not None:
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text(code)
    return info


def ascend_host(folder, *, torch_npu=WORKING, release="2.14.0", cuda=None, cann="9.2.1", **devices):
    """The variables of a host whose torch and torch_npu are stand-ins."""
    install(folder, "torch_npu", release, torch_npu)
    devices = {"count": 2, "start": "int", "ones": "numpy.ones(size)", "chip": "Ascend910B3"} | devices
    install(folder, "torch", "2.14.0" if cuda else "2.14.0+cpu", TORCH.format(**devices))
    (folder / "torch/version.py").write_text(f"cuda = {cuda!r}")
    (folder / "opp").mkdir()
    (folder / "opp/version.info").write_text(f"Version={cann}\n")
    env = {"PYTHONPATH": f"{folder}:{ROOT}", "ASCEND_ZOO_DEVICE": "npu"}
    return env | {"ASCEND_HOME_PATH": str(folder)} if cann else env


@pytest.fixture
def examine(tmp_path, monkeypatch):
    def report_of(env=None, **faults):
        variables = ascend_host(tmp_path, **faults) | (env or {})
        monkeypatch.syspath_prepend(tmp_path)
        report = Report()
        with patch.dict(os.environ, variables), patch.dict(sys.modules):
            for name in ("torch", "torch_npu"):
                sys.modules.pop(name, None)
            machine = host.examine(report)
        assert (machine is None) != report.passed
        return json.loads(report.as_json())

    return report_of


def test_a_sound_host_passes_with_its_versions(examine):
    report = examine()
    assert not failures(report)
    told = found(report, "ok")
    assert told["devices"] == "2 × Ascend910B3, 61.00 GiB each, at least 59.00 free"
    assert (told["torch"], told["torch-npu"], told["CANN"][:5]) == ("2.14.0+cpu", "2.14.0", "9.2.1")


@pytest.mark.parametrize(
    ("faults", "subject", "words"),
    [
        (
            {"torch_npu": NO_CANN, "cann": None},
            "torch-npu",
            ["`import torch` fails", "set_env.sh", "libhccl"],
        ),
        (
            {"torch_npu": "import os; os.abort()", "cuda": "13.0"},
            "torch-npu",
            ["CUDA build", "make setup NPU=1"],
        ),
        (
            {"torch_npu": NO_CANN.replace("hccl", "ascend_hal")},
            "torch-npu",
            ["driver's libraries", "npu-smi"],
        ),
        ({"release": "2.10.0"}, "torch-npu", ["2.10.0", "2.14"]),
        ({"cann": "8.3.RC1"}, "CANN", ["8.3.RC1", "too old", "9.1.0"]),
        ({"count": 0}, "devices", ["finds none", "npu-smi"]),
        ({"start": "lambda index: 1 / (1 - index)"}, "devices", ["start device 1", "ZeroDivisionError"]),
        ({"start": "lambda _: __import__('decorat0r')"}, "devices", ["decorat0r", "`npu` extra"]),
        ({"ones": "1 / 0"}, "devices", ["run an operator", "operator package"]),
        ({"chip": "Ascend310P3"}, "devices", ["Ascend310P3", "not an Atlas A2 or A3"]),
        ({"env": {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}}, "devices", ["ascending"]),
        ({"env": {"VLLM_PLUGINS": "ascend"}}, "VLLM_PLUGINS", ["ascend_zoo,ascend_zoo_models"]),
        ({"env": {"GLOO_SOCKET_IFNAME": "lo,no-such-card"}}, "network", ["names no-such-card,", "lo"]),
    ],
)
def test_each_trap_is_explained(examine, faults, subject, words):
    told = failures(examine(**faults))[subject]
    assert all(word in told for word in words), told


@pytest.mark.parametrize(
    ("version", "level"), [("24.1.rc3", "warning"), ("25.5.0", "ok"), ("26.0.RC1", "ok")]
)
def test_a_driver_older_than_cann_lists_gets_a_warning(examine, monkeypatch, tmp_path, version, level):
    monkeypatch.setattr(host, "DRIVER", tmp_path / "version.info")
    host.DRIVER.write_text(f"Version={version}\n")
    assert version in found(examine(), level)["driver"]


def test_a_torch_that_hangs_is_given_up(examine, monkeypatch):
    monkeypatch.setattr(host, "PROBE_SECONDS", 1)
    assert "did not end in 1 s" in failures(examine(torch_npu="import time; time.sleep(60)"))["torch-npu"]


def test_the_command_runs_where_torch_does_not_import_and_keeps_secrets_out_of_its_report(tmp_path):
    env = ascend_host(tmp_path, torch_npu=NO_CANN, cann=None) | {"VLLM_API_KEY": "hunter1"}
    install(tmp_path, "vllm_ascend", "0.23.0")
    words = [
        "model",
        "--api-key",
        "hunter2",
        "hunter3",
        "--hf_token=hunter4",
        "--max-num-batched-tokens",
        "77",
    ]
    command = [*COMMAND, *words, "--json", "--report", tmp_path / "report.json"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stdout == (tmp_path / "report.json").read_text() and "hunter" not in result.stdout
    report = json.loads(result.stdout)
    assert failures(report).keys() == {"torch-npu", "CANN", "vllm-ascend"} and report["command"][-1] == "77"


@pytest.mark.full
def test_the_real_wheel_without_cann_or_beside_a_cuda_build_is_explained_and_does_not_stop_a_plan(tmp_path):
    command = [VIRTUAL_NPU, "printenv", "PYTHONPATH", "LD_LIBRARY_PATH", "ASCEND_HOME_PATH"]
    paths, libraries, home = subprocess.check_output(command, text=True).splitlines()
    wheel = next(path for path in paths.split(":") if "wheel-" in path)
    without_cann = os.environ | {"PYTHONPATH": f"{wheel}:{tmp_path}:{ROOT}"}

    def doctor(env, *words):
        result = subprocess.run([*COMMAND, *words, "--json"], env=env, capture_output=True, text=True)
        report = json.loads(result.stdout)
        assert result.returncode == (not report["passed"])
        return failures(report)

    assert "torch_npu needs CANN" in doctor(without_cann)["torch-npu"]
    if host.is_cuda_build():
        with_cann = without_cann | {"LD_LIBRARY_PATH": libraries, "ASCEND_HOME_PATH": home}
        told = doctor(with_cann | {"ASCEND_OPP_PATH": f"{home}/opp"})["torch-npu"]
        assert "CUDA build" in told and "needs CANN" not in told, told

    rival = install(tmp_path, "vllm_ascend", "0.23.0", "raise SystemExit('the rival was imported')")
    groups = (
        f"[vllm.{kind}_plugins]\nascend_{kind} = vllm_ascend:register\n" for kind in ("platform", "general")
    )
    (rival / "entry_points.txt").write_text("".join(groups))
    assert not doctor(without_cann, miniature("qwen"), "--hardware", "a2")
