"""Reads a stored tensor, or a shard of it. safetensors' own pread slices read all of it first."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.checkpoint.errors import CheckpointError

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class RowReader:
    """For a file whose header safetensors has already checked."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self.path, self.start = path, file.tell()

    def read(self, name: str, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        entry = self.header[name]
        (height, *rest), (first, last) = entry["shape"] or [1], entry["data_offsets"]
        wanted, size, dtype = range(height)[rows], (last - first) // height, DTYPES[entry["dtype"]]
        offset = self.start + first + wanted.start * size
        if rest and len(own := range(rest[0])[columns]) < rest[0]:
            # Short runs, one in each row: a map that lasts for this copy saves thousands of reads.
            mapped = np.memmap(self.path, np.uint8, "r", offset, (len(wanted), size))
            runs = np.array(mapped[:, own.start * dtype.itemsize : own.stop * dtype.itemsize])
            return torch.from_numpy(runs).view(dtype)
        data = torch.empty(len(wanted) * size, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) != len(data):
                raise CheckpointError(f"{self.path} ends inside {name}; download it again")
        return data.view(dtype).view((len(wanted), *rest) if entry["shape"] else ())
