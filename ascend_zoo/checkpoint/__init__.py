"""Checkpoint files, their formats, and the view of them from which a layer loads itself."""

from ascend_zoo.checkpoint.errors import CheckpointError
from ascend_zoo.checkpoint.files.sources import Files, Listing
from ascend_zoo.checkpoint.formats.detect import Format, detect_format
from ascend_zoo.checkpoint.weights import BuildContext, Weights

__all__ = ["BuildContext", "CheckpointError", "Files", "Format", "Listing", "Weights", "detect_format"]
