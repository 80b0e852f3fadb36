"""Time to the first token of a 2,048-token prompt: recomputed, and loaded from host memory.

Start a server whose device holds one such prompt, so that each pushes out the one before:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --max-model-len 2176 \\
        --num-gpu-blocks-override 18 --kv-offloading-size 1 --enable-prompt-tokens-details
    python benchmarks/offload.py [--url http://127.0.0.1:8000] [--prompts 3]
"""

import argparse
import random
import re
import statistics
import time

import httpx

LENGTH, BLOCK = 2048, 128


def host_hits(client: httpx.Client) -> float:
    rows = re.findall(r"^vllm:external_prefix_cache_hits_total\S* (\S+)$", client.get("/metrics").text, re.M)
    return sum(map(float, rows))


def first_token(client: httpx.Client, prompt: list[int], loaded: int) -> float:
    """Seconds for an answer of one token, with `loaded` tokens from host memory and none from the device."""
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"max_load_tokens": loaded}}
    before, began = host_hits(client), time.perf_counter()
    usage = client.post("/v1/completions", json=body).raise_for_status().json()["usage"]
    seconds = time.perf_counter() - began
    hits, cached = host_hits(client) - before, (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    if hits != loaded or cached > loaded:
        raise SystemExit(f"{hits:.0f} tokens came from host memory and {cached} were cached, not {loaded}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompts", type=int, default=3, choices=range(2, 17), metavar="2..16")
    given = parser.parse_args()
    client = httpx.Client(base_url=given.url, timeout=600, trust_env=False)
    prompts = [random.choices(range(100, 40_000), k=LENGTH) for _ in range(given.prompts)]
    for prompt in prompts:  # now they are stored, so no timing below includes that
        first_token(client, prompt, 0)
    cases = {
        "recomputed": (prompts, 0),
        "loaded": (prompts, LENGTH),
        f"loaded, but the last {BLOCK} tokens are new": ([[*p[:-1], 99] for p in prompts], LENGTH - BLOCK),
    }
    medians = {}
    for name, (asked, loaded) in cases.items():
        times = [first_token(client, prompt, loaded) for prompt in asked]
        medians[name] = statistics.median(times)
        spread, gain = f"{min(times):.3f} to {max(times):.3f}", medians["recomputed"] / medians[name]
        print(f"{name}: {medians[name]:.3f} s ({spread}), {gain:.1f} times as soon")


if __name__ == "__main__":
    main()
