"""Miniatures and their references, made once a test process. Copy a folder before changing it."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from ascend_zoo.cli.miniature import write_miniature
from ascend_zoo.gates.reference import Reference


def miniature(name, form="bf16", **overrides) -> Path:
    """Overrides are write_miniature's: seed, keys of config.json, and miniature={recipe fields}."""
    return _written(name, form, json.dumps(overrides, sort_keys=True))


@cache
def _written(name, form, overrides):
    scratch = tempfile.mkdtemp(prefix="miniature-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return write_miniature(name, Path(scratch, f"{name}-{form}"), form, **json.loads(overrides))


@cache
def reference(folder) -> Reference:
    return Reference(folder)
