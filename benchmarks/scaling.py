"""Time on a CPU at ten times the prompt, the batch and the experts, beside transformers' growth.

python -m benchmarks.scaling

The models are miniatures. tests/reliability/test_growth.py counts launches and memory.
"""

from functools import partial
from pathlib import Path
from timeit import repeat

import torch

from ascend_zoo.runtime.types import Sampling
from tests.support.engine import load, random_tokens
from tests.support.families import NARROW
from tests.support.gated import Unpoisoned
from tests.support.miniatures import miniature, reference

FAMILIES = {
    "qwen3_moe": ({}, "num_experts"),
    "qwen3_next": ({"num_hidden_layers": 2, "full_attention_interval": 2}, "num_experts"),
    "deepseek_v3_2": (NARROW, "n_routed_experts"),
}
SAMPLING, WANTED = {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1}, 4


def seconds(folder: Path, length: int = 100, batch: int = 2) -> tuple[float, float]:
    """Ours and transformers', to prefill a batch and sample a few tokens."""
    prompts = [random_tokens(length, seed) for seed in range(batch)]
    engine = Unpoisoned(*load(folder), max_requests=batch, max_tokens=2048, max_length=1020)
    ours = partial(engine.generate, prompts, WANTED, Sampling(**SAMPLING))
    settings = {"do_sample": True, "min_new_tokens": WANTED, "max_new_tokens": WANTED, "pad_token_id": 0}
    peer = partial(reference(folder).model().generate, torch.tensor(prompts), **settings, **SAMPLING)
    return min(repeat(ours, number=1, repeat=3)), min(repeat(peer, number=1, repeat=3))


if __name__ == "__main__":
    print("| Times as long: ours (transformers') | Prompt | Batch | Experts |\n" + "|---" * 4 + "|")
    for name, (overrides, key) in FAMILIES.items():
        folder, more = (miniature(name, **overrides, **{key: experts}) for experts in (16, 160))
        ours, peer = seconds(folder)
        larger = seconds(folder, length=1000), seconds(folder, batch=20), seconds(more)
        print(f"| {name} |", *(f"{a / ours:.1f} ({b / peer:.1f}) |" for a, b in larger), flush=True)
