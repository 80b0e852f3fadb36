"""SmolLM2, a trained Llama, through `vllm serve` and lm-eval."""

import json
import subprocess

import pytest
from transformers import AutoTokenizer

from tests.support.paths import ROOT
from tests.support.server import (
    SMOLLM,
    Server,
    check_parity,
    check_prefix_hits,
    command_for,
    decode_events,
    on,
)


@pytest.fixture(scope="module", params=[on("cpu"), on("npu")])
def server(request):
    """As users start it, but for a smaller batch: the virtual NPU really computes its profiling step."""
    flags = ("--max-num-seqs", "6", "--max-num-batched-tokens", "160")
    with Server(SMOLLM, *flags, device=request.param, spawn=True) as running:
        yield running


@pytest.fixture(scope="module")
def text():
    return AutoTokenizer.from_pretrained(SMOLLM).encode((ROOT / "LICENSE").read_text())


def test_it_says_which_device_it_chose(server):
    assert server.log.count("running on the CPU") == (server.device == "cpu")


def test_it_chats_sensibly(server):
    assert "Paris" in server.chat("What is the capital of France?", temperature=0, max_tokens=20)["content"]


def test_parity(server, text):
    starts_and_lengths = [(300, 1), (400, 40), (500, 127), (700, 129), (900, 200), (1200, 257), (1500, 20)]
    check_parity(server, prompts=[text[start:][:length] for start, length in starts_and_lengths])


def test_parity_on_prefix_hits(server, text):
    check_prefix_hits(server, prefix=text[1600:1740])


def test_the_forward_probe_answers(server):
    assert server.client.get("/health_generate").is_success


def test_dense_decodes_replay_with_one_task_update_a_layer(server):
    if server.device == "npu":
        events = decode_events(server, 10)
        assert (events["replay"], events["wait"], events["launch"]) == (10, 10, 10 * 30)
    else:
        assert "Decode graphs for batches of [1, 2, 4, 6]" in server.log


@pytest.mark.parametrize("device", [on("cpu"), on("npu", full=True)])
def test_lm_eval_runs(device, tmp_path):
    facts = [
        ("The capital of France is", ["Berlin", "Paris"]),
        ("Water freezes and turns into", ["steam", "ice"]),
        ("One, two, three, four,", ["nine", "five"]),
        ("The opposite of hot is", ["green", "cold"]),
    ]
    (tmp_path / "facts.json").write_text(
        json.dumps([{"text": text, "choices": pair} for text, pair in facts])
    )
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "facts.json"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}",
        "doc_to_choice": "choices",
        "doc_to_target": 1,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    model = f"pretrained={SMOLLM},max_model_len=256,max_num_seqs=4,max_num_batched_tokens=256"
    flags = ["--model", "vllm", "--model_args", model, "--tasks", "facts", "--include_path", tmp_path]
    subprocess.run([*command_for(device, "lm_eval"), *flags, "--output_path", tmp_path / "out"], check=True)
    (report,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(report.read_text())["results"]["facts"]["acc,none"] == 1
