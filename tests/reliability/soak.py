"""Mixed requests against a server with too few blocks, and then SIGTERM. It exits 1 on a fault.

python -m tests.reliability.soak [--requests 10000] [--at-once 64] [--model NAME] [FOLDER [vllm serve flags]]

Without a folder it serves a miniature with MTP drafts: Qwen3-Next, which has recurrent states too, or V3.2.
A folder's model must be small enough for transformers to run on this host.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.families import NARROW
from tests.support.miniatures import miniature, reference
from tests.support.parity import LIMIT, Parity, measure
from tests.support.serving.server import LEAN, Server, output_sample, session, speculate

ONE_ANSWER_LIMIT = 4 * LIMIT  # a median of 16 tokens is noisy
MAX_GROWTH_MIB = 16
FEWEST_PREEMPTIONS = 500
# Miniature -> its settings, the tokens in one of its blocks, and the blocks that the server gets
MINIATURES = {
    "qwen3_next": ({"num_hidden_layers": 2, "full_attention_interval": 2}, 256, 48),
    "deepseek_v3_2": (NARROW, 128, 12),
}
PATTERN = "(ab){2}[0-9]{3}"
STREAM = {"ignore_eos": True, "return_token_ids": True, "prompt_logprobs": None}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"logit_bias": {"20": 5}, "bad_words": ["a"], "min_tokens": 1},
    {"allowed_token_ids": [20, 21]},
    {"prompt_logprobs": 1},
    {"n": 2},
]
BAD = [
    {"prompt": []},
    {"prompt": [-1]},
    {"prompt": [10**9]},
    {"max_tokens": 10**9},
    {"min_tokens": 2**63},
    {"seed": 2**64},
    {"temperature": -1},
    {"top_p": 2},
    {"logit_bias": {str(10**9): 1}},
    {"allowed_token_ids": [10**9]},
    {"logprobs": 10**6},
    {"bad_words": ["x" * 20000]},
    {"structured_outputs": {"regex": "("}},
]


class Soak:
    """Each kind of request is a method, which asserts what its client should see."""

    def __init__(self, server, block=128):
        self.server, self.kinds, self.faults, self.samples = server, Counter(), [], []
        self.prefixes = [random.Random(seed).choices(range(3, 500), k=2 * block) for seed in range(3)]

    def answered(self, draw, body):
        answer = self.server.complete(**body)
        assert len(answer["token_ids"]) == body["max_tokens"], answer

    def judged(self, draw, body):
        answer = self.server.complete(**body | {"max_tokens": 16, "logprobs": 0, "temperature": 1})
        self.samples.append(output_sample(body["prompt"], answer))

    def streamed(self, draw, body):
        chunks = self.server.stream("/v1/completions", **body | STREAM | {"n": 1})
        assert sum(len(chunk["token_ids"]) for chunk in chunks) == body["max_tokens"]

    def dropped(self, draw, body):
        """While it waits or prefills, or once it decodes."""
        body |= STREAM | {"max_tokens": 200, "stream": True}
        with self.server.client.stream("POST", "/v1/completions", json=body) as response:
            assert response.is_success, response.read()
            if draw.random() < 0.5:
                next(response.iter_lines())

    def structured(self, draw, body):
        settings = {"structured_outputs": {"regex": PATTERN}, "seed": body["seed"], "max_tokens": 12}
        message = self.server.chat("hello", chat_template_kwargs={"enable_thinking": False}, **settings)
        assert re.fullmatch(PATTERN, message["content"]), message

    def bad(self, draw, body):
        response = self.server.client.post("/v1/completions", json=body | draw.choice(BAD))
        assert response.status_code == 400, response.text

    def request(self, number, judged):
        draw = random.Random(number)
        kinds = [self.answered] * 10 + [self.streamed, self.dropped, self.bad] * 3 + [self.structured]
        kind = self.judged if judged else draw.choice(kinds)
        # Some hit a shared prefix and end just short of a block's edge. They need a new block in the middle
        # of decoding, which preempts another request, and that one hits its prefix again when it resumes.
        prompt = draw.choices(range(3, 500), k=draw.choice([1, 2, 5, 5, 12, 12, 30]))
        if draw.random() < 0.6:
            prefix = draw.choice(self.prefixes)
            prompt = [*prefix[: -draw.randint(4, 6)], *prompt[:1]]
        body = {"prompt": prompt, "max_tokens": draw.randint(1, 12), "seed": number, "temperature": 1}
        try:
            kind(draw, body | draw.choice(SETTINGS))
        except Exception as error:
            self.faults.append(f"request {number}, {kind.__name__}: {error!r:.300}")
        return kind.__name__

    def load(self, numbers, at_once, judge_every):
        with ThreadPoolExecutor(at_once) as pool:
            self.kinds.update(pool.map(lambda n: self.request(n, n % judge_every == 0), numbers))
        assert not self.faults, "\n".join(self.faults[:10])

    def check_idle(self):
        """Recurrent states are blocks too. The gauges move only with a step."""
        for _ in range(50):
            self.server.complete([5], 1)
            gauges = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
            if not any(held := [self.server.metric(name) for name in gauges]):
                return
            time.sleep(0.1)
        raise AssertionError(f"an idle server holds {dict(zip(gauges, held, strict=True))}")

    def check_answers(self):
        """Each answer on its own, as one wrong answer would not move the median of all."""
        each = [measure(reference(self.server.model), [sample]) for sample in self.samples]
        middle = (
            sorted(values)[len(each) // 2] for values in zip(*((p.error, p.floor) for p in each), strict=True)
        )
        typical = Parity(*middle)
        worst = Parity(max(parity.error for parity in each), typical.floor)
        print(f"{len(each)} answers against transformers: median {typical}; worst {worst.score:.2f}")
        assert typical.score <= LIMIT and worst.score <= ONE_ANSWER_LIMIT


def survivors_of_sigterm(server, seconds=60):
    """Only the first process gets the signal, as under Docker."""
    assert len(list(session(server.process.pid))) > 1
    server.process.terminate()
    deadline = time.monotonic() + seconds
    while (alive := list(session(server.process.pid))) and time.monotonic() < deadline:
        time.sleep(0.2)
    return alive


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--model", choices=MINIATURES, default="qwen3_next")
    parser.add_argument("serve", nargs=argparse.REMAINDER, help="a folder, and flags of vllm serve")
    options = parser.parse_args()
    settings, block, blocks = MINIATURES[options.model]
    folder, *flags = options.serve or (
        miniature(options.model, **settings),
        *("--max-model-len", 1024, "--max-num-seqs", 32, "--num-gpu-blocks-override", blocks, *LEAN),
        *speculate("mtp", 1),
    )
    with Server(Path(folder), *flags, "--disable-uvicorn-access-log", spawn=True) as server:
        soak, sizes, began = Soak(server, block), [], time.monotonic()
        for tenth in range(10):
            numbers = range(options.requests * tenth // 10, options.requests * (tenth + 1) // 10)
            soak.load(numbers, options.at_once, max(options.requests // 100, 1))
            soak.check_idle()
            sizes.append(sum(process.memory_info().rss for process in server.processes()) / 2**20)
            print(
                f"{numbers.stop} requests, {time.monotonic() - began:.0f} s, {sizes[-1]:.0f} MiB", flush=True
            )
        preemptions, hits = map(server.metric, ("num_preemptions_total", "prefix_cache_hits_total"))
        survivors = survivors_of_sigterm(server)
    growth = sizes[-1] - max(sizes[:5])
    print(dict(soak.kinds), f"{preemptions:.0f} preemptions, {hits:.0f} tokens from the prefix cache")
    print(f"Memory grew by {growth:.1f} MiB in the second half. {len(survivors)} processes outlived SIGTERM.")
    soak.check_answers()
    assert preemptions >= FEWEST_PREEMPTIONS and hits, "too many blocks; lower --num-gpu-blocks-override"
    return int(growth > MAX_GROWTH_MIB or bool(survivors))


if __name__ == "__main__":
    sys.exit(main())
