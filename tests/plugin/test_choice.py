import sys
from types import SimpleNamespace

import pytest

from ascend_zoo import plugin
from ascend_zoo.plugin import choice


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host with no device files and no variable set."""
    from vllm.platforms import builtin_platform_plugins, current_platform

    assert current_platform.is_out_of_tree()  # settled before the host changes
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    monkeypatch.setattr(choice, "DEVICE_FILES", tmp_path)
    choice.wanted_device.cache_clear()
    yield SimpleNamespace(
        add_npu=(tmp_path / "davinci0").touch,
        add_gpu=lambda: monkeypatch.setitem(builtin_platform_plugins, "cuda", lambda: "CudaPlatform"),
    )
    choice.wanted_device.cache_clear()


def test_a_plain_host_gets_its_cpu(host):
    assert plugin.choose_platform() and choice.usable_device() == "cpu"


def test_a_cuda_host_keeps_cuda(host):
    host.add_gpu()
    assert plugin.choose_platform() is None


@pytest.mark.parametrize(("value", "active"), [("cpu", True), ("off", False)])
def test_the_variable_outranks_the_host(host, monkeypatch, value, active):
    host.add_gpu()
    host.add_npu()
    monkeypatch.setenv(choice.VARIABLE, value)
    assert choice.wanted_device() == value and bool(plugin.choose_platform()) == active


@pytest.mark.parametrize(
    ("torch_npu", "remedy"),
    [(None, "make setup NPU=1"), (SimpleNamespace(npu=SimpleNamespace(device_count=lambda: 0)), "npu-smi")],
)
def test_a_broken_ascend_host_is_an_error_and_never_a_cpu_run(host, monkeypatch, torch_npu, remedy):
    host.add_npu()
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    assert plugin.choose_platform()
    with pytest.raises(RuntimeError, match=remedy):
        choice.usable_device()


def test_a_mistyped_device_is_named(host, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "gpu")
    with pytest.raises(RuntimeError, match="gpu is not a device; set it to npu, cpu or off"):
        choice.usable_device()
