"""lm-eval's scores through `vllm serve`, beside those of its own `hf` back end on the same items.

python benchmarks/scores.py HuggingFaceTB/SmolLM2-135M-Instruct [QUANTIZED_COPY ...] --data FOLDER
"""

import argparse
import tempfile
from pathlib import Path

from ascend_zoo.gates.engine.client import Client
from ascend_zoo.gates.engine.server import serving
from ascend_zoo.gates.spec import Generation, Task
from ascend_zoo.gates.tasks.harness import Scored, evaluate, load_task
from ascend_zoo.gates.tasks.stage import through_server

CONTEXT = 1024
FLAGS = ("--max-model-len", str(CONTEXT), "--max-num-seqs", "32", "--max-num-batched-tokens", "512")
SETTINGS = {
    "lambada_openai": {"metric": "acc"},
    "piqa": {"metric": "acc"},
    "wikitext": {"metric": "word_perplexity"},
    "gsm8k": {
        "metric": "exact_match",
        "filter": "flexible-extract",
        "shots": 1,
        "generation": Generation(max_gen_toks=128),
    },
}


def describe(task: Task, scored: Scored, truth: Scored) -> str:
    def results(run: Scored) -> dict[int, float]:
        return {each["doc_id"]: each[task.metric] for each in run.samples if each["filter"] == task.filter}

    values = {
        name.partition(",")[0]: value
        for name, value in scored.metrics.items()
        if name.endswith(f",{task.filter}") and "stderr" not in name
    }
    text = ", ".join(f"{name} {value:.5g}" for name, value in values.items())
    if not task.is_perplexity and scored is not truth:
        own = results(scored)
        changes = [own[item] - result for item, result in results(truth).items()]
        text += f"; items gained {changes.count(1)}, lost {changes.count(-1)}"
    return f"{task.task}, {scored.items} items: {text}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="the float model, then any quantized copies")
    parser.add_argument("--data", type=Path, help="as for `ascend-zoo gate`")
    parser.add_argument("--items", type=int, nargs=4, default=[None] * 4, metavar=tuple(SETTINGS))
    parser.add_argument("--dtype", default="auto", help="the server's")
    options = parser.parse_args()
    tasks = [
        Task.model_construct(task=name, items=items, context=CONTEXT, **settings)
        for (name, settings), items in zip(SETTINGS.items(), options.items, strict=True)
    ]
    source, truths = options.models[0], {}
    for task in tasks:
        # The API back end keeps two places of a rolling window free, and the windows must be the same.
        arguments = {"pretrained": source, "dtype": "float32", "device": "cpu", "max_length": CONTEXT - 2}
        arguments["batch_size"] = {"wikitext": 1, "gsm8k": 32}.get(task.task, 8)
        truth = truths[task.task] = evaluate(task, load_task(task, options.data), "hf", arguments, None)
        print("SCORE hf float32:", describe(task, truth, truth), flush=True)
    for model in options.models:
        with serving(
            model, (*FLAGS, "--dtype", options.dtype), Path(tempfile.mkdtemp(), "server.log")
        ) as url:
            for task in tasks:
                scored = through_server(task, load_task(task, options.data), Client(url), source, None)
                print(f"SCORE {model}:", describe(task, scored, truths[task.task]), flush=True)


if __name__ == "__main__":
    main()
