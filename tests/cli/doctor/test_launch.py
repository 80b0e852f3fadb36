"""doctor's view of a launch: flags, files, chat and memory. Each remedy that it prints is then tried."""

import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_zoo.cli import main
from tests.cli.doctor.reading import failures, found
from tests.support.adapters import adapter
from tests.support.families import NARROW
from tests.support.miniatures import SPARSE_C8, miniature
from tests.support.paths import ROOT, SHARED
from tests.support.serving.core import offloading
from tests.support.serving.server import SMOLLM, speculate

CONFIGS = SHARED / "data/configs"
BRIEF = ("--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "32")
TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(miniature("qwen"), tmp_path / "my 模型")


def test_a_sound_launch_passes_without_a_weight_being_read(plan, folder, monkeypatch):
    from ascend_zoo.checkpoint import Files

    monkeypatch.setattr(Files, "read", lambda *_: pytest.fail("a weight was read"))
    report = plan(folder, *BRIEF, *TOOLS, "hermes", "-tp", "2", env={"VLLM_ASCEND_ENABLE_NZ": "1"})
    assert not found(report, "failure", "warning")
    assert found(report, "ok").keys() == {"flags", "chat", "tool calls", "tensors", "layout", "memory"}
    assert "VLLM_ASCEND_ENABLE_NZ" in found(report, "note")["settings"]


@pytest.mark.parametrize(
    ("flags", "subject", "words"),
    [
        (
            ["--rope-scaling", "{}", "--swap-spaces", "4"],
            "flags",
            ["--hf-overrides", "no flag --swap-spaces"],
        ),
        (["--max-modle-len", "9", "--hardwear", "a2"], "flags", ["is --max-model-len", "is --hardware"]),
        (speculate("ngram", 2, prompt_lookup_maks=3), "flags", ["nearest is prompt_lookup_max"]),
        (["--compilation-config", '{"cudagraph_mod": "NONE"}'], "flags", ["nearest is cudagraph_mode"]),
        (["--enforce-eager ", "--seed 1"], "flags", ["--enforce-eager is quoted", "--seed is quoted"]),
        (["--additional-config", "None"], "flags", ["--additional-config", "JSON object"]),
        (["--config", ROOT / ".gitignore"], "flags", [".gitignore holds no settings"]),
        (["--config", "absent.yaml"], "flags", ["--config file absent.yaml does not exist"]),
        (
            ["--sed", "1", "-tp", "two", "--gpu-memory-utilization", "90", "--kv-cache-dtype", "fp8"],
            "flags",
            ["--seed", "'two'", "gpu_memory_utilization", "--kv-cache-dtype fp8"],
        ),
        (["--tensor-parallel-size", "two"], "flags", ["--tensor-parallel-size", "'two'"]),
        (["--additional-config", "{'plain_ops': []}"], "flags", ["--additional-config", "not JSON"]),
        (["--additional-config", '{"plain_ops": ["npu_swilgu"]}'], "flags", ["nearest is npu_swiglu"]),
        (["--cpu-offload-gb", "4", "--dtype", "float32"], "flags", ["--cpu-offload-gb", "Use bfloat16"]),
        (["--gpu-memory-utilization", "90"], "flags", ["gpu_memory_utilization"]),
        (["--max-model-len", "100M"], "flags", ["max_model_len"]),
        (["--quantization", "ascend"], "flags", ["not quantized", "Drop the flag"]),
        (["--tool-call-parser", "hermez", "--enable-auto-tool-choice"], "flags", ["hermez"]),
        (["--reasoning-parser", "qwen9"], "flags", ["qwen9"]),
        ([*TOOLS, "llama3_json"], "tool calls", ["cannot read", "hermes"]),
        (["--chat-template", "{% for %}"], "chat", ["--chat-template"]),
        (["--chat-template", "absent.jinja"], "flags", ["absent.jinja"]),
        (["-tp", "32"], "flags", ["heads"]),
        (["-dp", "32"], "layout", ["needs 32 devices on this host, and 16"]),
        (speculate("eagle3", 2, model="absent/draft"), "model", ["absent/draft", "hf download"]),
        (["--enable-lora", "--lora-modules", "sql=/absent"], "adapters", ["/absent"]),
        (["--additional-config", '{"trusted_ops": ["graph"]}'], "flags", ["nearest is graph replay"]),
        (SPARSE_C8, "flags", ["enable_sparse_c8", "has none"]),
        (["--kv-cache-memory-bytes", "1000"], "memory", ["Give --kv-cache-memory-bytes"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list | tuple) else "",
)
def test_a_bad_flag_is_named(plan, flags, subject, words):
    faults = failures(plan(miniature("qwen"), *BRIEF, *flags))
    assert faults.keys() == {subject} and all(word in faults[subject] for word in words), faults


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            {"PYTORCH_ALLOC_CONF": "", "PYTORCH_NPU_ALLOC_CONF": ""},
            "both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC",
        ),
        ({"HCCL_CONNECT_TIMEOUT": "10000"}, "from 120 to 7200"),
        ({"HCCL_BUFFSIZE": "1G"}, "HCCL_BUFFSIZE is '1G'"),
        ({"INF_NAN_MODE_FORCE_DISABLE": "1"}, "infinities"),
    ],
)
def test_a_variable_that_would_stop_the_device_is_named(plan, env, words):
    assert words in failures(plan(miniature("qwen"), *BRIEF, env=env))["flags"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    return min(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "subject", "words"),
    [
        (shutil.rmtree, "model", "is not a folder"),
        (lambda f: (f / "config.json").unlink(), "model", "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "model", "not valid JSON"),
        (lambda f: edit(f / "config.json", architectures=["GPT2LMHeadModel"]), "model", "not in ascend-zoo"),
        (lambda f: edit(f / "config.json", intermediate_size=64), "tensors", "has shape"),
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-9]), "tensors", ".safetensors"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "model", "has no tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_folder_is_named(plan, folder, damage, subject, words):
    damage(folder)
    faults = failures(plan(folder, *BRIEF))
    assert faults.keys() == {subject} and words in faults[subject], faults


def test_a_config_alone_plans_the_w8a8_checkpoint_that_quantize_would_write(plan, tmp_path):
    real = miniature("deepseek_v3_2", "w8a8")
    shutil.copy(miniature("deepseek_v3_2") / "config.json", tmp_path)
    flags = *BRIEF, "--quantization", "ascend", *speculate("mtp", 1)
    assumed, known = plan(tmp_path, *flags), plan(real, *flags)
    assert not failures(assumed) and {"quantization", "chat", "tensors"} <= found(assumed, "note").keys()
    assert assumed["memory"]["weights"] == pytest.approx(known["memory"]["weights"], rel=0.02)


def test_an_fp8_config_alone_is_planned_as_it_would_load(plan, tmp_path):
    shutil.copy(miniature("qwen", "fp8") / "config.json", tmp_path)
    report = plan(tmp_path, *BRIEF, "-dp", 2, "--kv-cache-memory-bytes", 1 << 24)
    assert "become int8 while loading" in found(report, "note")["quantization"]
    tokens, length = (report["memory"][key] for key in ("cache_tokens", "longest_request"))
    assert (
        f"holds {tokens:,} tokens, which is {tokens / length:.1f} requests" in found(report, "ok")["memory"]
    )


def test_it_names_the_exchange_and_the_least_buffer_that_would_fuse_it(plan):
    """By the vendor's formula for A3, a token of 1,024 values takes 8 x 2,560 + 3 x 2,048 bytes, twice."""
    folder = miniature("qwen3_moe", hidden_size=1024, num_experts=8, num_experts_per_tok=2)
    flags = "-tp", 2, "--enable-expert-parallel", "--max-model-len", 256, "--max-num-seqs", 128
    least = math.ceil(2 * 64 * (8 * 2560 + 3 * 2048) / 2**20)
    small, enough = (
        found(plan(folder, *flags, "--max-num-batched-tokens", 256, env={"HCCL_BUFFSIZE": str(size)}), "note")
        for size in (least - 1, least)
    )
    assert "decode step uses all-gather" in small["experts"] and f"HCCL_BUFFSIZE={least}," in small["experts"]
    assert enough["experts"].endswith("uses the fused exchange, and the largest prefill all-to-all.")


def test_int8_caches_are_planned_at_the_vendors_row_sizes(plan):
    """A latent takes 656 bytes, and an indexer's key 128 and a float16 scale: in two layers and the draft."""
    memory = plan(miniature("deepseek_v3_2"), *BRIEF, *SPARSE_C8, *speculate("mtp", 1))["memory"]
    assert memory["cache"] / memory["cache_tokens"] == pytest.approx(3 * (656 + 130), rel=1e-3)


@pytest.mark.full
def test_a_launch_that_does_not_fit_is_told_by_how_much_and_each_way_out_works(plan, tmp_path):
    """16 layers of 1.56 GiB, whose cache takes 256 KiB a token."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 16, "vocab_size": 1024}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    shutil.copy(miniature("llama") / "config.json", tmp_path)
    edit(tmp_path / "config.json", **sizes, **heads, max_position_embeddings=1 << 17)
    flags = tmp_path, *BRIEF, "-tp", "1", "--max-model-len", "128K", "--gpu-memory-utilization", "0.9"
    told = failures(plan(*flags))["memory"]
    weights = 2 * 8192 * (16 * (3 * 28672 + 4 * 4096) + 2 * 1024)
    missing = weights / 2**30 + 32 - 0.9 * 60.96
    assert float(re.search(r"by ([\d.]+) GiB", told)[1]) == pytest.approx(missing, abs=0.2)
    ways = advice(told)
    assert list(ways) == ["A shorter context", "More of each device", "More devices"], told
    assert ways["More devices"] == ["--tensor-parallel-size", "2"]
    for way in ways.values():
        assert not found(plan(*flags, *way), "failure", "warning"), way


def advice(told):
    return {title: shlex.split(flags) for title, flags in re.findall(r"\. ([\w ]+): `(.*?)`", told)}


@pytest.mark.full
def test_advice_runs_from_the_cheapest_change_to_more_hardware(plan, tmp_path):
    """Each replica caches whole requests, and --gpu-memory-utilization makes the devices small."""
    shutil.copy(miniature("deepseek_v3_2", **NARROW) / "config.json", tmp_path)
    edit(tmp_path / "config.json", max_position_embeddings=1 << 20)
    sizes = "--max-model-len", "512K", "--max-num-seqs", "256", "--max-num-batched-tokens", "8192"
    flags = tmp_path, *sizes, "-dp", "2", "--gpu-memory-utilization", "0.04"
    ways = advice(failures(plan(*flags))["memory"])
    order = ["A shorter context", "Smaller batches", "More of each device", "Another layout", "int8 caches"]
    assert list(ways)[: len(order)] == order, ways
    for way in ways.values():
        assert not found(plan(*flags, *way), "failure", "warning"), way


@pytest.mark.full
@pytest.mark.shared
@pytest.mark.parametrize(
    ("flags", "hardware", "title", "words"),
    [
        (("-tp", "8", "-ep", "--max-model-len", "8192"), "a2", "More devices", "--nnodes 2"),
        (("-tp", "16", *speculate("mtp", 3)), "a3", "A shorter context", "--max-model-len"),
        (("-tp", "8", "-dp", "2", "-ep", "--max-model-len", "8192"), "a2", "Another layout", "--nnodes 2"),
    ],
)
def test_advice_for_v3_2_passes_when_tried(plan, flags, hardware, title, words):
    launch = CONFIGS / "DeepSeek-V3.2", "--quantization", "ascend", *flags
    ways = advice(" ".join(failures(plan(*launch, hardware=hardware)).values()))
    print("ADVICE", ways)
    assert words in " ".join(ways[title])
    for way in ways.values():
        assert not failures(plan(*launch, *way, hardware=hardware)), way


def test_the_remedy_for_a_hub_name_ends_the_error(plan, tmp_path):
    flags = SMOLLM, *BRIEF, "--download-dir", tmp_path
    remedy = re.search(r"`(hf download .*?)`", failures(plan(*flags))["model"])[1]
    program, *words = shlex.split(remedy)
    subprocess.run([Path(sys.executable).with_name(program), *words, "--cache-dir", tmp_path], check=True)
    assert not failures(plan(*flags))


def test_an_adapter_is_held_to_the_model(plan):
    def report_for(base):
        flags = "--enable-lora", "--lora-modules", f"sql={adapter(miniature('qwen'), 'all')}"
        return plan(base, *BRIEF, *flags)

    assert "sql fits the model" in found(report_for(miniature("qwen")), "ok")["adapters"]
    assert "is refused" in failures(report_for(miniature("qwen", intermediate_size=256)))["adapters"]


def test_offloadings_staging_buffer_is_counted_and_this_machines_memory_is_not(plan):
    report = plan(miniature("qwen"), *BRIEF, *offloading(1 << 42))
    assert not failures(report)
    assert report["memory"]["buffers"] > plan(miniature("qwen"), *BRIEF)["memory"]["buffers"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hardware", "a2"], "give a MODEL"),
        (["model", "--hardware", "310p"], "invalid choice"),
        (["model", "--report", "/absent/report.json"], "/absent/report.json"),
    ],
)
def test_a_misused_command_ends_with_status_2(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *words])
    assert message in capsys.readouterr().err
