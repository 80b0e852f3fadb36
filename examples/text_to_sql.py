"""Teach SmolLM2 to write SQL with a LoRA adapter, and judge the served result by running the SQL.

python examples/text_to_sql.py train sql-adapter
vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-lora --lora-modules sql=sql-adapter
python examples/text_to_sql.py judge http://127.0.0.1:8000
"""

import argparse
import random
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle, islice, product

import httpx

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Answer with one SQL query on staff(name, city, team, age, salary)."
CITIES = ("Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Delhi", "Berlin")
TEAMS = ("sales", "legal", "design", "support", "finance", "research")
QUESTIONS = {
    "Who {is_}?": "name",
    "How many people {are}?": "COUNT(*)",
    "What is the total pay of those who {are}?": "SUM(salary)",
    "What is the top pay of those who {are}?": "MAX(salary)",
    "How old on average are those who {are}?": "AVG(age)",
}
CONDITIONS = [
    [(f"based in {city}", f"city = '{city}'") for city in CITIES],
    [(f"working in {team}", f"team = '{team}'") for team in TEAMS],
    [(f"older than {age}", f"age > {age}") for age in range(25, 60, 4)],
    [(f"paid under {pay}", f"salary < {pay}") for pay in range(40, 95, 6)],
]
STEPS, BATCH, UNSEEN = 40, 4, 20


def examples() -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Questions with their SQL: some to train on, and others that training never sees."""
    pairs = [
        (question.format(is_=f"is {words}", are=f"are {words}"), f"SELECT {column} FROM staff WHERE {test};")
        for (question, column), kind in product(QUESTIONS.items(), CONDITIONS)
        for words, test in kind
    ]
    random.Random(0).shuffle(pairs)
    return pairs[UNSEEN:], pairs[:UNSEEN]


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


def train(folder: str, steps: int) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    lessons = cycle(examples()[0])
    for step in range(steps):
        questions, queries = zip(*islice(lessons, BATCH), strict=True)
        prompts = tokenizer.apply_chat_template(
            list(map(chat, questions)), add_generation_prompt=True, tokenize=False
        )
        answers = [query + tokenizer.eos_token for query in queries]
        batch = tokenizer(list(map(str.__add__, prompts, answers)), padding=True, return_tensors="pt")
        labels = tokenizer(answers, padding=True, return_tensors="pt")  # both end in the same column
        wanted = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        logits = model(**batch, logits_to_keep=wanted.shape[1] + 1).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step + 1} of {steps}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)


def rows(answer: str) -> list[tuple[object, ...]] | None:
    """What the first query in an answer finds in a small table. Prose or a code fence around it is fine."""
    if not (query := re.search(r"\bSELECT\b[^;`]*", answer, re.IGNORECASE)):
        return None
    pick = random.Random(1)
    staff = [
        (f"p{number}", pick.choice(CITIES), pick.choice(TEAMS), pick.randint(20, 65), pick.randint(30, 99))
        for number in range(300)
    ]
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE staff(name, city, team, age, salary)")
        database.executemany("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", staff)
        try:
            return sorted(database.execute(query[0]), key=repr)
        except sqlite3.Error:
            return None


def judge(url: str) -> None:
    def ask(model: str, question: str) -> str:
        """The base talks before it writes SQL, so it gets room for that."""
        body = {"model": model, "messages": chat(question), "temperature": 0, "max_tokens": 128}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=900).raise_for_status()
        return reply.json()["choices"][0]["message"]["content"]

    questions, queries = zip(*examples()[1], strict=True)
    for model in (BASE, "sql"):
        with ThreadPoolExecutor(UNSEEN) as pool:
            answers = list(pool.map(ask, [model] * UNSEEN, questions))
        print(*map("{} {!r}".format, questions, answers), sep="\n")
        score = sum(rows(answer) == rows(query) for answer, query in zip(answers, queries, strict=True))
        print(f"{model} gets the right rows for {score} of {UNSEEN} unseen questions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("train", "judge"))
    parser.add_argument("where", help="the folder to write, or the server's address")
    parser.add_argument("--steps", type=int, default=STEPS, help="how long to train (default: %(default)s)")
    options = parser.parse_args()
    if options.action == "train":
        train(options.where, options.steps)
    else:
        judge(options.where)
