"""A gate's second stage: lm-eval's tasks through the server, and retrieval from a long context."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ascend_zoo.gates.engine.client import TIMEOUT_SECONDS, Client
from ascend_zoo.gates.engine.protocol import EngineFailure
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Checkpoint, Gate, Scheme, Task
from ascend_zoo.gates.tasks.harness import Scored, evaluate, load_task
from ascend_zoo.gates.tasks.retrieval import check_retrieval
from ascend_zoo.gates.tasks.scores import judge_task


@dataclass
class TaskStage:
    """The constructor reads the data sets, so call it before the slow start of an engine."""

    gate: Gate
    checkpoint: Checkpoint | None
    scheme: str
    tokenizer: str
    data: Path | None
    limit: int | None
    seed: int
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        tasks = self.checkpoint.tasks if self.checkpoint else []
        if (tasks or self.gate.retrieval) and not find_spec("lm_eval"):
            raise ValueError("Tasks need lm-eval: pip install 'ascend-zoo[eval]', or give --parity-only")
        self.tasks = [(task, load_task(task, self.data)) for task in tasks]

    def run(self, client: Client) -> Iterator[Check]:
        false_alarm = self.gate.false_alarm / max(len(self.tasks) + bool(self.gate.retrieval), 1)
        if not self.tasks:
            note = "gate.yaml has no score for this checkpoint; see --as and --gate"
            yield Check("tasks", "published scores", "not checked", note=note)
        for task, loaded in self.tasks:
            if task.context > client.max_length:
                note = f"it needs a --max-model-len of {task.context}"
                yield Check("tasks", task.task, "not checked", note=note)
            else:
                self.say(f"tasks: {task.task}")
                scored = through_server(task, loaded, client, self.tokenizer, self.limit)
                whole = task.model_copy(update={"items": task.items or len(loaded.eval_docs)})
                yield judge_task(whole, scored.metrics, scored.items, self.allowed(task), false_alarm)
        if self.gate.retrieval:
            self.say("tasks: retrieval")
            yield check_retrieval(client, self.gate.retrieval, self.limit, self.seed, false_alarm)

    def allowed(self, task: Task) -> Scheme | None:
        """The allowance for quantization, or None unless this model is coarser than the one that scored."""
        order = ["float", "w8a16", "w8a8", "w4a8"]
        coarser = order.index(self.scheme.replace("fp8", "w8a8")) > order.index(task.source_scheme)
        return self.gate.scheme(self.scheme) if coarser else None


def through_server(task: Task, loaded: Any, client: Client, tokenizer: str, limit: int | None) -> Scored:
    from aiohttp import ClientError

    os.environ["OPENAI_API_KEY"] = client.api_key or "none"  # lm-eval would print it as an argument
    backend = "local-chat-completions" if task.chat else "local-completions"
    path = "/v1/chat/completions" if task.chat else "/v1/completions"
    arguments = {"base_url": client.url + path, "model": client.model, "max_length": task.context}
    arguments["num_concurrent"] = max(client.traits.max_num_seqs, 2)
    arguments["timeout"] = 48 * TIMEOUT_SECONDS  # it includes the time that a request waits in the queue
    arguments |= {} if task.chat else {"tokenizer": tokenizer, "tokenizer_backend": "huggingface"}
    try:
        return evaluate(task, loaded, backend, arguments, limit)
    except (ClientError, TimeoutError) as error:
        kind = ValueError if 400 <= getattr(error, "status", 0) < 500 else EngineFailure
        raise kind(f"lm-eval's requests for {task.task} failed: {error}") from None
