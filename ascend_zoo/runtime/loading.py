"""Loading in two passes: a listing from the JSON files alone, then the tensors, held to that listing."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from ascend_zoo.checkpoint import Files, Format, Listing, Weights
from ascend_zoo.checkpoint.files.ahead import ReadAhead
from ascend_zoo.kernels.table import bound
from ascend_zoo.layers import Layer
from ascend_zoo.parallel import Mesh


class Loader:
    """Layers that one checkpoint holds. Building it needs no weight file, and tells their size."""

    def __init__(
        self, layers: Sequence[Layer], format: Format, dtype: torch.dtype, positions: int, mesh: Mesh
    ) -> None:
        self.layers = layers
        self.weights = Weights(Listing(), format, torch.device("meta"), dtype, positions, mesh)
        self.fill(Listing())

    def fill(self, listing: Listing) -> None:
        self.listing, self.weights = listing, replace(self.weights, source=listing, allocated=[])
        with bound("shapes"):
            for layer in self.layers:
                layer.load(self.weights)
        self.device_bytes = sum(self.weights.allocated)

    def open(self, folder: Path, *, pickle: bool = False) -> Files:
        """The folder's tensors, once their headers are known to match the listing."""
        files = Files(folder, self.weights.format.fp8_block, pickle=pickle)
        if self.listing.misjudged(files):
            self.fill(Listing(stored=files.stored))
        files.verify(self.listing)
        return files

    def load(self, folder: Path, device: torch.device, *, pickle: bool = False) -> None:
        self.read(self.open(folder, pickle=pickle), device)

    @torch.inference_mode()
    def read(self, files: Files, device: torch.device, *, progress: bool = False) -> None:
        weights = replace(self.weights, source=files, device=device, allocated=[])
        files.ahead = ReadAhead(files.fetch, reads := self.listing.reads)
        bar = tqdm(desc="Loading weights", total=len(reads), unit="tensor", disable=not progress)
        with bar, closing(files.ahead):
            files.on_read = bar.update
            for layer in self.layers:
                layer.load(weights)
