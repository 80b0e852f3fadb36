"""Miniatures and their references, made once a test process. Copy a folder before changing it."""

import atexit
import json
import shutil
import tempfile
from collections import deque
from functools import cache, lru_cache
from pathlib import Path

import torch

from ascend_zoo.cli.miniature import write_miniature
from tests.support.reference import Reference


def miniature(name, form="bf16", **overrides) -> Path:
    """Overrides are write_miniature's: seed, keys of config.json, and miniature={recipe fields}."""
    return _written(name, form, json.dumps(overrides, sort_keys=True))


@cache
def _written(name, form, overrides):
    scratch = tempfile.mkdtemp(prefix="miniature-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return write_miniature(name, Path(scratch, f"{name}-{form}"), form, **json.loads(overrides))


class Remembering(Reference):
    """The model is causal, so a recent sequence also answers for its prefixes."""

    def __init__(self, folder):
        super().__init__(folder)
        self.recent = deque(maxlen=16)

    def logprobs(self, tokens, dtype=torch.float32):
        tokens = list(tokens)
        for longer, its_dtype, rows in self.recent:
            if its_dtype == dtype and longer[: len(tokens)] == tokens:
                return rows[: len(tokens)].clone()
        self.recent.append((tokens, dtype, super().logprobs(tokens, dtype)))
        return self.recent[-1][2].clone()


@lru_cache(maxsize=4)
def reference(folder) -> Reference:
    return Remembering(folder)
