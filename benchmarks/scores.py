"""A checkpoint's gate tasks on lm-eval's own `hf` back end: the scores to hold a served model to.

python benchmarks/scores.py HuggingFaceTB/SmolLM2-135M-Instruct --data FOLDER
"""

import argparse
import json
from pathlib import Path

from transformers import AutoConfig

from ascend_zoo.gates.harness import evaluate, load_task
from ascend_zoo.gates.spec import find_gate, read_gate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, help="as for `ascend-zoo gate`")
    parser.add_argument("--limit", type=int, help="as for `ascend-zoo gate`")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--samples", type=Path, help="a folder for each item's result")
    options = parser.parse_args()
    gate = read_gate(find_gate(AutoConfig.from_pretrained(options.model).architectures[0]))
    if not (checkpoint := gate.checkpoint(options.model)):
        parser.error(f"its family's gate.yaml lists no tasks for {options.model}")
    for task in checkpoint.tasks:
        arguments = {"pretrained": options.model, "dtype": options.dtype, "device": "cpu"}
        # The API back end keeps two places of a rolling window free, and the windows must be the same.
        arguments |= {"max_length": task.context - 2, "batch_size": 1 if task.is_perplexity else 16}
        scored = evaluate(task, load_task(task, options.data), "hf", arguments, options.limit)
        print(task.task, scored.items, "items:", scored.metrics, flush=True)
        if options.samples:
            (options.samples / f"{task.task}.json").write_text(json.dumps(scored.samples, default=str))


if __name__ == "__main__":
    main()
