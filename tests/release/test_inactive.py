"""Where vLLM has another platform, having this package installed changes nothing."""

import os
import subprocess
import sys

import pytest

from ascend_zoo.plugin import choice

# vLLM's own CPU platform stands in for a GPU: it is one of the built-in ones, and a variable selects it.
SCRIPT = """
import os, sys
from vllm import ModelRegistry
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

load_general_plugins()
assert type(current_platform).__module__.startswith("vllm."), current_platform
assert ModelRegistry.models["LlamaForCausalLM"].module_name.startswith("vllm.")
assert "ascend" not in QUANTIZATION_METHODS
print(*sorted(name for name in sys.modules if name.startswith("ascend_zoo")))
"""


@pytest.mark.full
def test_vllm_keeps_its_platform_and_models_and_imports_only_the_choice():
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", choice.VARIABLE: ""}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True)
    assert output.splitlines()[-1] == "ascend_zoo ascend_zoo.plugin ascend_zoo.plugin.choice"


def finds_a_device():
    return "their.Platform"


def finds_none():
    return None


@pytest.mark.parametrize(("detector", "device"), [("finds_a_device", "off"), ("finds_none", "cpu")])
def test_another_packages_platform_is_left_in_charge(detector, device, tmp_path, monkeypatch):
    from vllm.platforms import current_platform

    assert current_platform.is_out_of_tree()  # settled before the host changes
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntheirs = {__name__}:{detector}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    assert choice.wanted_device.__wrapped__() == device
