"""Retrieval from a long context: a register of numbered codes, and a question about one of them.

No score is published for it. The model sets its own, on registers too short for any key to be dropped.
"""

import random

from ascend_zoo.gates.engine.client import NEUTRAL, Client
from ascend_zoo.gates.report import Check
from ascend_zoo.gates.spec import Retrieval
from ascend_zoo.gates.tasks.scores import judge_share

NAME = "retrieval"
SHORT = 8  # entries
ABLE = 0.8  # the share of short registers below which a model cannot do the task at all
COLOURS = ("red", "blue", "green", "grey", "black", "white", "brown", "pink")
THINGS = ("locker", "gate", "safe", "door", "cabinet", "drawer", "crate", "vault")


def register(entries: int, depth: float, generator: random.Random) -> tuple[str, str]:
    """A prompt and its answer, which lies `depth` of the way through."""
    numbers = generator.sample(range(100, 1000 + 10 * entries), entries)
    keys = [f"The code of {generator.choice(COLOURS)} {generator.choice(THINGS)} {n} is" for n in numbers]
    codes = [str(generator.randrange(10000, 100000)) for _ in keys]
    asked = int(depth * entries)
    lines = "".join(f"{key} {code}.\n" for key, code in zip(keys, codes, strict=True))
    return f"Register:\n{lines}\nOne line of the register, copied exactly:\n{keys[asked]}", codes[asked]


def share_found(client: Client, entries: int, items: int, generator: random.Random) -> float:
    def finds(item: tuple[str, str]) -> bool:
        answer = client.post("/v1/completions", prompt=item[0], max_tokens=10, temperature=0, **NEUTRAL)
        return item[1] in answer["choices"][0]["text"]

    registers = [register(entries, number / items, generator) for number in range(items)]
    return sum(client.together(finds, registers, NAME)) / items


def check_retrieval(
    client: Client, spec: Retrieval, limit: int | None, seed: int, false_alarm: float
) -> Check:
    if spec.tokens > client.max_length:
        return Check("tasks", NAME, "not checked", note=f"it needs a --max-model-len of {spec.tokens}")
    items, generator = min(spec.items, limit or spec.items), random.Random(seed)
    short = share_found(client, SHORT, items, generator)
    if short < ABLE:
        return Check("tasks", NAME, "not checked", note=f"the model finds only {short:.0%} in short texts")
    most = spec.tokens // 8  # no tokenizer is so thrifty, and numbers are as long as they will be
    per_entry = client.post("/tokenize", prompt=register(most, 0, generator)[0])["count"] / most
    entries = int(0.97 * (spec.tokens - 64) / per_entry)
    found = share_found(client, entries, items, generator)
    details = {"short": short, "control": items, "entries": entries}
    name = f"{NAME} in {spec.tokens} tokens"
    return judge_share(name, found, items, short * spec.score, 0, false_alarm, **details)
