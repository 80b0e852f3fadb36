"""What a bfloat16 recurrent state costs over 4,000 decode steps, each of which rounds it. Runs on a CPU.

python -m benchmarks.state_precision
"""

import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from ascend_zoo.runtime.types import Sampling
from tests.support import engine
from tests.support.miniatures import miniature, reference, without_choices
from tests.support.parity import Sample, measure

TOKENS, LAST = 4000, 500
MEMORIES = (100, 10_000)


def remembering(folder: Path, memory: int) -> Path:
    """A Qwen3-Next miniature whose heads forget by 1/e in about `memory` tokens."""
    source = without_choices(miniature("qwen3_next", max_position_embeddings=2 * TOKENS))
    (file,) = shutil.copytree(source, folder).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith(("A_log", "dt_bias")):
            tensor.fill_(-torch.tensor(memory).log() if name.endswith("A_log") else 0)
    save_file(tensors, file)
    return folder


def main(scratch: Path) -> None:
    for memory in MEMORIES:
        folder = remembering(scratch / str(memory), memory)
        with patch.object(engine, "POSITIONS", 2 * TOKENS):
            model, _ = engine.load(folder)
        for dtype in (torch.float32, torch.bfloat16):
            runner = engine.Engine(model, max_length=TOKENS + 8, max_requests=1, state_dtype=dtype)
            (job,) = runner.generate([[5]], TOKENS, Sampling(temperature=100.0, seed=0, logprobs=0))
            parity = measure(reference(folder), [Sample(job.tokens, job.logprobs[-LAST:])])
            print(f"memory {memory:5}, {dtype}: {parity}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
