"""The one error for a checkpoint that cannot be loaded."""

from collections.abc import Iterable


class CheckpointError(ValueError):
    """The message names the file or tensor, and the remedy."""


def some(items: Iterable[str], most: int = 8) -> str:
    listed = list(items)
    return "; ".join(listed[:most]) + (f"; and {len(listed) - most} more" if len(listed) > most else "")
