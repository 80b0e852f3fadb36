"""The code of `tools/upstream`. It needs only the standard library, git and uv."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class ToolError(Exception):
    """The check could not be made, which says nothing of vLLM."""
