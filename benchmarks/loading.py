"""Loading a checkpoint on a CPU, beside reading its files into memory.

python benchmarks/loading.py [FOLDER ...]

Without folders: SmolLM2, and two layers with Qwen3-30B-A3B's sizes and 24 experts in each stored form.
"Cold" drops the files from the page cache first. Figures are medians of five rounds.
"""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint import BuildContext, detect_format
from ascend_zoo.cli.miniature import write_miniature
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.loading import Loader

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_experts": 24}


def reading(folder: Path) -> Callable[[], object]:
    def read(path: Path) -> torch.Tensor:
        memory = torch.empty(path.stat().st_size, dtype=torch.uint8)
        with path.open("rb") as file:
            file.readinto(memory.numpy().data)
        return memory

    return lambda: list(map(read, folder.glob("*.safetensors")))


def loading(folder: Path) -> Callable[[], object]:
    config = AutoConfig.from_pretrained(folder)
    model = registry.load_class(registry.MODELS[config.architectures[0]])(config)
    format = detect_format(folder, getattr(config, "quantization_config", None), "int8")
    return partial(
        Loader([model], BuildContext(format, torch.bfloat16, 2048, Mesh())).load, folder, Device().torch
    )


def seconds(prepare: Callable[[Path], Callable[[], object]], folder: Path, cold: bool) -> float:
    work = prepare(folder)
    gc.collect()
    for path in folder.glob("*.safetensors") if cold else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    _kept = work()
    return time.perf_counter() - began


def report(name: str, folder: Path) -> None:
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**30
    for cold in (True, False):
        rounds = [[seconds(prepare, folder, cold) for prepare in (reading, loading)] for _ in range(5)]
        read, load = np.median(rounds, 0)
        cells = (
            name,
            f"{size:.2f}",
            "cold" if cold else "warm",
            *(f"{x:.2f}" for x in (size / read, size / load, load / read)),
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads\n")
    print(
        "| Checkpoint | GiB | Files | Reading, GiB/s | Loading, GiB/s | Times reading |\n" + "|---" * 6 + "|"
    )
    for given in sys.argv[1:]:
        report(given, Path(given))
    if not sys.argv[1:]:
        patterns = ["config.json", "model.safetensors"]
        report(
            "SmolLM2", Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))
        )
        for form in ("bf16", "w8a8", "fp8"):
            with tempfile.TemporaryDirectory() as scratch:
                report(f"Experts, {form}", write_miniature("qwen3_moe", Path(scratch, form), form, **SIZES))
