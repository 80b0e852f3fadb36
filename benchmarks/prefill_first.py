"""Time to the first token and between tokens, under the default scheduler and the prefill-first one.

Start two servers. They take turns at the same stream of requests:

    serve="vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --max-model-len 1024
        --max-num-seqs 16 --max-num-batched-tokens 256 --no-enable-prefix-caching"
    $serve --port 8000 &
    $serve --port 8001 --additional-config '{"ascend_scheduler_config": {"enabled": true}}' &
    python benchmarks/prefill_first.py [--requests 8] [--interval 2.0] [--rounds 2]
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

PROMPT, ANSWER = 512, 32


def token_times(client: httpx.Client, number: int, delay: float) -> np.ndarray:
    """When each token came, in seconds after the request was sent."""
    prompt = random.Random(number).choices(range(100, 40_000), k=PROMPT)
    body = {"prompt": prompt, "max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
    time.sleep(delay)
    began, times = time.perf_counter(), []
    with client.stream(
        "POST", "/v1/completions", json=body | {"stream": True, "return_token_ids": True}
    ) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                tokens = json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
                times += [time.perf_counter() - began] * len(tokens)
    return np.array(times)


def run(url: str, requests: int, interval: float) -> list[np.ndarray]:
    with (
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(requests) as pool,
    ):
        return list(pool.map(lambda number: token_times(client, number, number * interval), range(requests)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--default-url", default="http://127.0.0.1:8000")
    parser.add_argument("--prefill-first-url", default="http://127.0.0.1:8001")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--interval", type=float, default=2.0, help="seconds between arrivals")
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    urls = {"default": given.default_url, "prefill first": given.prefill_first_url}
    answers: dict[str, list[np.ndarray]] = {name: [] for name in urls}
    for url in urls.values():
        run(url, 1, 0)  # warms it up
    for number in range(given.rounds):
        for name in sorted(urls, reverse=number % 2 == 1):
            answers[name] += run(urls[name], given.requests, given.interval)
    for name, rows in answers.items():
        times = np.stack(rows) * 1000
        for what, values in (("to the first token", times[:, 0]), ("between tokens", np.diff(times))):
            median, late = np.percentile(values, [50, 99])
            print(
                f"{name}, ms {what}: mean {values.mean():.0f}, median {median:.0f}, 99th centile {late:.0f}"
            )


if __name__ == "__main__":
    main()
