"""Whatever takes a hub name fetches it from the hub that vLLM would use."""

import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

from ascend_zoo.checkpoint import adapter
from ascend_zoo.cli.quantize.source import Source
from ascend_zoo.gates import hub


@pytest.mark.parametrize("fetch", [adapter.locate, hub.locate, lambda name: Source(name).folder])
@pytest.mark.parametrize(("variable", "expected"), [("0", "hf"), ("True", "modelscope"), ("1", "modelscope")])
def test_the_variable_chooses_the_hub(fetch, variable, expected, tmp_path, monkeypatch):
    for name in ("hf", "modelscope"):
        (tmp_path / name).mkdir()
        for file in ("config.json", adapter.SETTINGS, adapter.TENSORS):
            (tmp_path / name / file).write_text('{"architectures": ["LlamaForCausalLM"]}')
    modelscope = SimpleNamespace(snapshot_download=lambda *_, **__: tmp_path / "modelscope")
    monkeypatch.setitem(sys.modules, "modelscope", modelscope)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path / "hf")
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", variable)
    assert fetch("owner/name") == tmp_path / expected


def test_a_missing_modelscope_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    with pytest.raises(OSError, match="install modelscope, or unset it"):
        hub.locate("owner/name")
