"""Scores from lm-eval: through `ascend-zoo gate --url` beside its `hf` back end, and by its own command."""

import json
import subprocess
import sys
from unittest.mock import patch

import yaml

from ascend_zoo.gates.spec import MODELS, Task
from ascend_zoo.gates.tasks.harness import evaluate, load_task
from tests.support.gated import run_command
from tests.support.paths import SHARED
from tests.support.serving.server import SMOLLM, command_for

CONTEXT = 512
TASKS = [
    {"task": "lambada_openai", "metric": "acc", "items": 6},
    {"task": "piqa", "metric": "acc", "items": 6},
    {"task": "wikitext", "metric": "word_perplexity", "items": 1},
    {"task": "gsm8k", "metric": "exact_match", "filter": "flexible-extract", "items": 2}
    | {"generation": {"max_gen_toks": 8}},
]
SHARES = [("lambada_openai", "acc,none"), ("piqa", "acc,none"), ("gsm8k", "exact_match,flexible-extract")]
CAPITALS = [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Germany", "Berlin")]


def data_folder(folder):
    """../shared's files, with only the start of WikiText's first page."""
    for file in (SHARED / "data" / "eval").iterdir():
        rows = [json.loads(line) for line in file.read_bytes().splitlines()[:6]]
        rows = [{"page": rows[0]["page"][:5000]}] if "page" in rows[0] else rows
        (folder / file.name).write_text("\n".join(map(json.dumps, rows)))
    return folder


def on_transformers(data):
    """Each task's metrics. The API back end keeps two places of a rolling window free."""
    from lm_eval.models.huggingface import HFLM

    model = HFLM(SMOLLM, dtype="float32", device="cpu", max_length=CONTEXT - 2, batch_size=2)
    tasks = [Task(**settings, score=0.5, source="unused") for settings in TASKS]
    return {task.task: evaluate(task, load_task(task, data), model, None, None).metrics for task in tasks}


def gate_beside_transformers(server, folder, *flags, **gate):
    """The report of a gate that must not fail, and for each task its metrics and those of `hf`."""
    truths = on_transformers(data_folder(folder))
    tasks = [
        task | {"score": truths["wikitext"]["word_perplexity,none"] if task["task"] == "wikitext" else 0.5}
        for task in ({"context": CONTEXT, "source": "a test"} | task for task in TASKS)
    ]
    gate = yaml.safe_load((MODELS / "llama" / "gate.yaml").read_text()) | gate
    (folder / "gate.yaml").write_text(
        yaml.dump(gate | {"checkpoints": [{"names": [SMOLLM], "tasks": tasks}]})
    )
    files = ("--gate", folder / "gate.yaml", "--data", folder, "--output", folder / "report.json")
    flags += ("--no-strict",)  # so few items are too few for the gate to judge, so the callers compare them
    assert run_command(server.model, "--url", server.client.base_url, "--as", SMOLLM, *files, *flags) == 0
    report = json.loads((folder / "report.json").read_text())
    unchecked = [check for check in report["checks"] if check["status"] == "not checked"]
    assert all("so few items" in check["note"] for check in unchecked), unchecked
    details = [check["details"] for check in report["checks"] if "metrics" in check["details"]]
    own = {each["settings"]["task"]: each["metrics"] for each in details}
    print(*(f"SCORES {own[name]} beside {truths[name]}" for name in truths), sep="\n")
    return report, own, truths


def plain_lm_eval(folder, backend, server=None, device="cpu"):
    """The share of four capitals that the model knows, by the commands in docs/gates.md."""
    chat, rows = "chat" in backend, [{"land": land, "city": city} for land, city in CAPITALS]
    (folder / "capitals.json").write_text(json.dumps(rows))
    task = {"task": "capitals", "dataset_path": "json", "test_split": "train", "doc_to_target": "city"}
    task["dataset_kwargs"] = {"data_files": str(folder / "capitals.json"), "cache_dir": str(folder)}
    if chat:
        cities = "|".join(city for _, city in CAPITALS)
        steps = [{"function": "regex", "regex_pattern": f"({cities})"}, {"function": "take_first"}]
        task |= {"output_type": "generate_until", "doc_to_text": "What is the capital of {{land}}?"}
        task |= {
            "generation_kwargs": {"max_gen_toks": 10},
            "filter_list": [{"name": "none", "filter": steps}],
        }
    else:
        task |= {"output_type": "multiple_choice", "doc_to_text": "The capital of {{land}} is"}
        task |= {"doc_to_choice": [city for _, city in CAPITALS]}
    metric = "exact_match" if chat else "acc"
    (folder / "capitals.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": metric}]}))

    flags = ["--model", backend, "--tasks", folder / "capitals.yaml", "--output_path", folder / "out"]
    if server:
        from lm_eval.__main__ import cli_evaluate

        url = server.client.base_url.join("/v1/chat/completions" if chat else "/v1/completions")
        model = f"model={server.model},base_url={url},num_concurrent=4"
        flags += ["--apply_chat_template"] if chat else []
        model += "" if chat else ",tokenizer_backend=huggingface"
        with patch.object(sys, "argv", ["lm_eval", *map(str, flags), "--model_args", model]):
            cli_evaluate()
    else:
        model = f"pretrained={SMOLLM},max_model_len=256,max_num_seqs=4,max_num_batched_tokens=256"
        subprocess.run([*command_for(device, "lm_eval"), *flags, "--model_args", model], check=True)
    (report,) = (folder / "out").rglob("results*.json")
    return json.loads(report.read_text())["results"]["capitals"][f"{metric},none"]
