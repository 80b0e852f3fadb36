"""Tests long-context retrieval: the model sees a list of numbered codes, and is asked for one of them.

No score is published, so the baseline is the model's own accuracy on lists too short for any key to be lost.
"""

import random

from ascend_zoo.gates.engine.client import NEUTRAL, Client
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Retrieval
from ascend_zoo.gates.tasks.scores import judge_accuracy

NAME = "retrieval"
SHORT = 8  # the number of entries in a baseline list
MIN_BASELINE = 0.8  # below this baseline accuracy, the model cannot do the task at all
COLOURS = ("red", "blue", "green", "grey", "black", "white", "brown", "pink")
THINGS = ("locker", "gate", "safe", "door", "cabinet", "drawer", "crate", "vault")


def make_prompt(entries: int, depth: float, generator: random.Random) -> tuple[str, str]:
    """A prompt and its answer, which lies `depth` of the way through."""
    numbers = generator.sample(range(100, 1000 + 10 * entries), entries)
    keys = [f"The code of {generator.choice(COLOURS)} {generator.choice(THINGS)} {n} is" for n in numbers]
    codes = [str(generator.randrange(10000, 100000)) for _ in keys]
    asked = int(depth * entries)
    lines = "".join(f"{key} {code}.\n" for key, code in zip(keys, codes, strict=True))
    return f"Register:\n{lines}\nOne line of the register, copied exactly:\n{keys[asked]}", codes[asked]


def accuracy(client: Client, entries: int, items: int, generator: random.Random) -> float:
    def finds(item: tuple[str, str]) -> bool:
        prompt, code = item
        answer = client.post("/v1/completions", prompt=prompt, max_tokens=10, temperature=0, **NEUTRAL)
        return code in answer["choices"][0]["text"]

    prompts = [make_prompt(entries, number / items, generator) for number in range(items)]
    return sum(client.map_concurrently(finds, prompts, NAME)) / items


def check_retrieval(
    client: Client, spec: Retrieval, limit: int | None, seed: int, false_alarm: float
) -> Check:
    if spec.tokens > client.max_length:
        return Check("tasks", NAME, "not checked", note=f"it needs a --max-model-len of {spec.tokens}")
    items, generator = min(spec.items, limit or spec.items), random.Random(seed)
    short = accuracy(client, SHORT, items, generator)
    if short < MIN_BASELINE:
        return Check("tasks", NAME, "not checked", note=f"the model finds only {short:.0%} in short texts")
    most = spec.tokens // 8  # an upper bound on the entries, since each takes over 8 tokens
    per_entry = client.post("/tokenize", prompt=make_prompt(most, 0, generator)[0])["count"] / most
    entries = int(0.97 * (spec.tokens - 64) / per_entry)
    found = accuracy(client, entries, items, generator)
    details = {"short": short, "control": items, "entries": entries}
    name = f"{NAME} in {spec.tokens} tokens"
    return judge_accuracy(name, found, items, short * spec.score, 0, false_alarm, **details)
