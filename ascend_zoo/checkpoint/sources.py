"""Where tensors come from. A model loads twice: from a Listing, which costs nothing, then from Files."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_zoo.checkpoint import fp8
from ascend_zoo.checkpoint.ahead import Index, Read, ReadAhead
from ascend_zoo.checkpoint.errors import CheckpointError, some
from ascend_zoo.checkpoint.folder import find_shards, open_weights, visible
from ascend_zoo.checkpoint.reading import first_bytes
from ascend_zoo.checkpoint.rows import RowReader

FP8, FP8_SCALE = "F8_E4M3", "_scale_inv"
FLOATS = ("BF16", "F16", "F32")
TYPES = {"I8": torch.int8, "I32": torch.int32, "I64": torch.int64} | dict.fromkeys(FLOATS, torch.float32)
PICKLE = "pytorch_model.bin"  # how many EAGLE3 drafts are published


class Wanted(NamedTuple):
    shape: tuple[int, ...]
    types: tuple[str, ...]  # safetensors' names for the types that will do


@dataclass
class Listing:
    """Hands out shape-only tensors, and notes what a model asks for and what it leaves aside."""

    wanted: dict[str, Wanted] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)  # tensors, or modules with all that they hold
    reads: list[Read] = field(default_factory=list)  # in order
    stored: Container[str] | None = None  # the files' names, once they are known
    guesses: dict[str, bool] = field(default_factory=dict)  # until then, what `holds` answered

    def holds(self, name: str, guess: bool) -> bool:
        return self.guesses.setdefault(name, guess) if self.stored is None else name in self.stored

    def misjudged(self, files: "Files") -> bool:
        """Whether a guess was wrong, so that the model must be listed again with the files' names."""
        return any(files.holds(name, guess) != guess for name, guess in self.guesses.items())

    def read(self, name: str, wanted: Wanted, index: Index) -> Tensor:
        self.wanted[name] = wanted
        part = torch.empty(wanted.shape, dtype=TYPES[wanted.types[0]], device="meta")[index]
        self.reads.append(Read(name, index, part.numel()))
        return part

    def skip(self, name: str) -> None:
        self.unused.add(name)

    def skips(self, name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[:count]) in self.unused for count in range(len(parts), 0, -1))


class Files:
    """The safetensors files of a folder. Reads use pread, as mapped files would count as host memory."""

    def __init__(
        self, folder: Path, fp8_block: tuple[int, int] | None = None, *, pickle: bool = False
    ) -> None:
        self.folder, self.fp8_block = folder, fp8_block
        self.on_read: Callable[[], object] = lambda: None
        self.stored: dict[str, Any] = {}  # name -> safetensors' lazy slice
        self.readers: dict[str, RowReader] = {}
        self.ahead = ReadAhead(self.fetch)
        if (folder / PICKLE).exists() and not visible(folder, "*.safetensors*"):
            if not pickle:
                raise CheckpointError(
                    f"{folder / PICKLE} is a pickle; convert it to safetensors, or pass --trust-remote-code"
                )
            self.stored = read_pickle(folder / PICKLE)
            return
        shards, index = find_shards(folder)
        for path in shards:
            self.add(path, index)

    def add(self, path: Path, index: dict[str, Path]) -> None:
        """Of a tensor that two files hold, the index chooses one."""
        file, reader = open_weights(path), RowReader(path)
        for name in file.offset_keys():
            if name in self.readers and index.get(name) != path:
                if index.get(name) == (first := self.readers[name].path):
                    continue
                raise CheckpointError(f"{name} is in both {first} and {path.name}; remove the stray file")
            self.stored[name], self.readers[name] = file.get_slice(name), reader

    def verify(self, listing: Listing) -> None:
        """Hold the headers to a listing, so that a bad checkpoint fails before any weight is read."""
        wanted = dict(listing.wanted)
        for name, (shape, types) in listing.wanted.items():
            if self.fp8_block and types == FLOATS and self.is_fp8(name):
                blocks = tuple(-(-size // block) for size, block in zip(shape, self.fp8_block, strict=False))
                wanted |= {name: Wanted(shape, (FP8,)), name + FP8_SCALE: Wanted(blocks, FLOATS)}
        faults = [f"{name} is missing" for name in wanted if name not in self.stored]
        for name, stored in self.stored.items():
            shape, kind = tuple(stored.get_shape()), stored.get_dtype()
            if name not in wanted:
                faults += (
                    [] if listing.skips(name) else [f"{name} is no part of this model{self.place(name)}"]
                )
            elif shape != wanted[name].shape:
                faults.append(f"{name} has shape {list(shape)}, not {list(wanted[name].shape)}")
            elif kind not in wanted[name].types:
                faults.append(f"{name} is stored as {kind}, not {' or '.join(wanted[name].types)}")
        if faults:
            unread = set(visible(self.folder, "*.safetensors")) - {
                each.path for each in self.readers.values()
            }
            stale = f" The index leaves out {some(sorted(path.name for path in unread))}." if unread else ""
            raise CheckpointError(
                f"{self.folder} does not hold the model that its JSON files describe: {some(faults)}.{stale} "
                "Download the checkpoint again, or check that all its files come from one export."
            )

    def place(self, name: str) -> str:
        return f" (in {self.readers[name].path.name})" if name in self.readers else ""

    def holds(self, name: str, guess: bool) -> bool:
        return name in self.stored

    def is_fp8(self, name: str) -> bool:
        return name in self.stored and self.stored[name].get_dtype() == FP8

    def fetch(self, name: str, index: Index) -> Tensor:
        if name in self.readers:
            return self.readers[name].read(name, *index)
        return self.stored[name][index or ...]

    def read(self, name: str, wanted: Wanted, index: Index) -> Tensor:
        """The part `index` of a tensor, on the host. An FP8 weight comes back as float32."""
        self.on_read()
        tensor = self.ahead.take(name, index)
        if not (self.fp8_block and self.is_fp8(name)):
            return tensor
        # The last block of an axis may be partial, and a shard may start inside a block.
        rows, columns = (
            torch.arange(size)[part] // block
            for size, part, block in zip(
                wanted.shape, index or (slice(None),) * 2, self.fp8_block, strict=True
            )
        )
        scale = self.stored[name + FP8_SCALE][...].float()
        if not scale.isfinite().all():
            raise CheckpointError(f"{name}{FP8_SCALE} must be finite; download the checkpoint again")
        if fp8.has_nan(tensor):
            raise CheckpointError(f"{name} must be finite; download the checkpoint again")
        return fp8.widen(tensor, scale.index_select(1, columns), rows)

    def skip(self, name: str) -> None:
        """Surplus tensors were settled by `verify`."""


@dataclass
class Unpickled:
    """A tensor, with the interface of safetensors' lazy slice."""

    tensor: Tensor

    def get_shape(self) -> torch.Size:
        return self.tensor.shape

    def get_dtype(self) -> str:
        names = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.int64: "I64"}
        return names.get(self.tensor.dtype, str(self.tensor.dtype))

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor[index]


def read_pickle(path: Path) -> dict[str, Unpickled]:
    """`weights_only` admits tensors and plain containers, so the file cannot run code."""
    first_bytes(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (UnpicklingError, RuntimeError, OSError):
        content = None
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise CheckpointError(
            f"{path} is damaged or holds more than tensors; download it again, or convert it to safetensors"
        )
    return {name: Unpickled(tensor) for name, tensor in content.items()}
