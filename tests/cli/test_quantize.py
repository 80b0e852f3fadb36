"""`ascend-zoo quantize` around a stand-in for msmodelslim. test_recipes.py and e2e/ run the real one."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_zoo.checkpoint import Files, Weights
from ascend_zoo.cli import main
from ascend_zoo.cli.quantize import modelslim, writer
from ascend_zoo.cli.quantize.source import Source
from tests.support.engine import load
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.paths import ROOT

DESCRIPTION = "quant_model_description.json"


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """No environment may be built, and the command's signal handlers end with the test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(modelslim, "uv", lambda *_: pytest.fail("an environment was built"))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    (tmp_path / "work").mkdir()
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "work" / "out"


@pytest.fixture
def run_tool(tmp_path, monkeypatch, out):
    """Quantizes the Qwen3-Next miniature with a script in the tool's place. `saved` is where it writes."""

    def run(script):
        start = "import os, shutil, sys, time\nsaved = sys.argv[sys.argv.index('--save_path') + 1]\n"
        (tmp_path / "tool.py").write_text(start + script)
        modelslim.cache_folder().mkdir(parents=True)
        monkeypatch.setattr(modelslim, "DRIVER", tmp_path / "tool.py")
        monkeypatch.setattr(modelslim, "ensure_environment", lambda: Path(sys.executable))
        main(["quantize", str(miniature("qwen3_next")), str(out), "--calibration", str(ROOT / "LICENSE")])

    return run


def export(folder, change=lambda tensors, description: None):
    """A script that leaves what msmodelslim leaves of Qwen3-Next: no draft, and files for the owner only."""
    shutil.copytree(miniature("qwen3_next", "w8a8"), folder)
    (shard,) = folder.glob("*.safetensors")
    tensors, description = (
        {name: value for name, value in content.items() if not name.startswith("mtp.")}
        for content in (load_file(shard), json.loads((folder / DESCRIPTION).read_text()))
    )
    change(tensors, description)
    save_file(tensors, shard)
    shard.chmod(0o600)
    (folder / DESCRIPTION).write_text(json.dumps(description))
    index = {"metadata": {"total_size": 0}, "weight_map": dict.fromkeys(tensors, shard.name)}
    (folder / writer.INDEX).write_text(json.dumps(index))
    return f"shutil.copytree({str(folder)!r}, saved)"


def test_qwen3_next_keeps_its_draft_and_its_tokenizer(run_tool, tmp_path, out, capsys):
    run_tool(export(tmp_path / "export"))
    source, files = Files(miniature("qwen3_next")), Files(out)
    drafts = [name for name in source.stored if name.startswith("mtp.")]
    assert drafts and all(
        torch.equal(files.stored[name].read(), source.stored[name].read()) for name in drafts
    )
    model, draft = load(out, mtp=True)
    assert draft is not None and model.format.changed_inputs == "smoothed"
    assert (out / "tokenizer_config.json").read_text() == (
        source.folder / "tokenizer_config.json"
    ).read_text()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert list(out.parent.iterdir()) == [out]
    assert "Quantizing: 100%" in capsys.readouterr().err


EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, kinds: kinds.update({EXPERT: "FLOAT"}), f"{EXPERT} is FLOAT, not W8A8_DYNAMIC"),
        (lambda tensors, _: tensors.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda tensors, _: tensors[f"{EXPERT}_scale"].fill_(torch.nan), f"{EXPERT}_scale is not finite"),
        (lambda tensors, _: tensors.update({EXPERT: tensors[EXPERT].float()}), f"{EXPERT} is stored as F32"),
    ],
)
def test_a_result_that_is_not_as_asked_is_discarded(run_tool, tmp_path, out, capsys, change, message):
    with pytest.raises(SystemExit, match="2"):
        run_tool(export(tmp_path / "export", change))
    assert message in capsys.readouterr().err
    assert not any(out.parent.iterdir())


def test_a_failure_gives_the_first_error_and_keeps_the_log(run_tool, out, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_tool("os.mkdir(saved)\ntry: 1 / 0\nexcept Exception: raise ValueError('wrong transformers')")
    error = capsys.readouterr().err
    assert "msmodelslim failed: ZeroDivisionError" in error
    assert "wrong transformers" in Path(error.split()[-1]).read_text()
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_ends_the_tool_and_leaves_nothing(run_tool, tmp_path, out, number, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    note = f"os.mkdir(saved); print(os.getpid(), file=open({str(tmp_path / 'pid')!r}, 'w'), flush=True)"
    with pytest.raises(SystemExit, match="130"):
        # Once it has filled the pipe, the command must be reading.
        run_tool(f"{note}\nprint('.' * 200000)\nos.kill({os.getpid()}, {int(number)})\ntime.sleep(600)")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize("early", [True, False])
def test_it_never_overwrites(run_tool, tmp_path, out, capsys, early):
    out.mkdir()
    if early:
        (out / "config.json").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        run_tool(f"open({str(out / 'config.json')!r}, 'w').write('mine')\n" + export(tmp_path / "export"))
    assert "is not an empty folder" in capsys.readouterr().err
    assert {file.name: file.read_text() for file in out.iterdir()} == {"config.json": "mine"}


@pytest.mark.parametrize(
    ("name", "form", "flags", "message"),
    [
        ("llama", "bf16", ["--scheme", "w4a8"], "has no w4a8: choose from w8a8, w8a8-dynamic, w8a16"),
        ("llama", "bf16", ["--calibration", "absent.txt"], "absent.txt is not a file"),
        ("llama", "bf16", ["--scheme", "W8A16", "--calibration", __file__], "leave out --calibration"),
        ("qwen3_next", "w8a8", [], "is already quantized"),
        ("qwen3_next", "fp8", [], "use --scheme w8a8-dynamic"),
    ],
)
def test_a_bad_request_fails_before_any_environment(out, capsys, name, form, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", str(miniature(name, form)), str(out), *flags])
    assert message in capsys.readouterr().err
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("config.json", "has no config.json"),
        ("tokenizer.json", "has no tokenizer"),
        ("model-00001-of-00001.safetensors", "finish the download"),
    ],
)
def test_an_incomplete_model_fails_before_any_environment(tmp_path, out, capsys, lost, message):
    source = shutil.copytree(miniature("llama"), tmp_path / "source", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", str(source), str(out)])
    assert message in capsys.readouterr().err
    assert not any(out.parent.iterdir())


def test_a_path_that_the_tool_refuses_fails_before_any_environment(out, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", str(miniature("llama")), str(out.parent / "my models" / "out")])
    assert "choose an OUT in another folder" in capsys.readouterr().err


def test_a_config_saved_by_transformers_5_is_staged_in_the_old_spelling(tmp_path):
    folder = shutil.copytree(miniature("llama"), tmp_path / "source")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_scaling")
    del config["rope_theta"]
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_parameters": scaling | {"rope_theta": 777}})
    )
    modelslim.stage(Source(str(folder)), tmp_path / "staged")
    staged = json.loads((tmp_path / "staged" / "config.json").read_text())
    assert (staged["rope_theta"], staged["rope_scaling"]) == (777, scaling)


def test_an_interrupted_environment_is_built_afresh_and_then_reused(monkeypatch):
    calls = []

    def uv(command, *arguments):
        calls.append(arguments)
        if command == "venv":
            arguments[-1].mkdir()  # which fails on what an earlier attempt left
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(modelslim, "uv", uv)
    with pytest.raises(KeyboardInterrupt):
        modelslim.ensure_environment()
    assert modelslim.ensure_environment() == modelslim.ensure_environment()
    assert len(calls) == 4
    assert {"transformers==4.57.1", f"torch=={torch.__version__.partition('+')[0]}"} <= set(calls[-1])


def device_tensors(folder, monkeypatch, **settings):
    """All that the loader allocates, in order."""
    tensors, empty = [], Weights.empty
    with monkeypatch.context() as patch:
        patch.setattr(Weights, "empty", lambda *a, **k: tensors.append(empty(*a, **k)) or tensors[-1])
        load(folder, **settings)
    return [tensor for tensor in tensors if not tensor.is_meta]


@pytest.mark.parametrize(
    ("name", "sizes", "mtp"),
    [
        ("deepseek_v3_2", NARROW, True),
        ("qwen3_next", {}, True),
        *(
            pytest.param(name, {}, mtp, marks=pytest.mark.full)
            for name, mtp in [("deepseek_v3_2", 1), ("deepseek_v3", 1), ("glm5", 1), ("qwen3_moe", 0)]
        ),
    ],
)
def test_converted_fp8_loads_to_the_weights_that_fp8_does(name, sizes, mtp, out, monkeypatch):
    source = miniature(name, "fp8", **sizes)
    monkeypatch.setattr(writer, "SHARD_BYTES", 2**21)
    main(["quantize", str(source), str(out), "--scheme", "w8a8-dynamic"])
    assert len(list(out.glob("*.safetensors"))) > 1
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    converted, expected = (device_tensors(folder, monkeypatch, mtp=mtp) for folder in (out, source))
    assert any(tensor.dtype == torch.int8 for tensor in converted)
    torch.testing.assert_close(converted, expected, rtol=0, atol=0)
