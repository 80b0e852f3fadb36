"""Operands and comparisons that the kernel tests share."""

from itertools import accumulate

import torch

from ascend_zoo.kernels import BLOCK_SIZE


def strided(*shape, dtype=torch.bfloat16):
    """Random values laid out as one part of a fused projection's output."""
    width = torch.Size(shape[1:]).numel()
    return torch.randn(shape[0], width + 64).to(dtype)[:, 32:-32].unflatten(1, shape[1:])


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def angles(tokens, size, dtype):
    """cos and sin [tokens, size], each laid out as cat(f, f)."""
    angle = (torch.rand(tokens, size // 2) * 6).repeat(1, 2)
    return angle.cos().to(dtype), angle.sin().to(dtype)


def assert_rounded(actual, expected, dtype, roundings=1):
    """`actual` has this type, and differs from the exact result by no more than a few roundings to it."""
    assert actual.dtype == dtype
    error = roundings * torch.finfo(dtype).eps
    floor = (1e-5 if roundings == 1 else error) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=error, atol=floor)


def assert_quantized(y, scale, expected):
    """Each row of `expected` was mapped onto ±127 and rounded to nearest."""
    assert (y.dtype, scale.dtype) == (torch.int8, torch.float32)
    torch.testing.assert_close(scale, expected.abs().amax(-1).float() / 127, rtol=1e-4, atol=0)
    assert (y - expected / scale[:, None]).abs().max() < 0.51


class Pages:
    """Sequences of (queries, keys), in shuffled blocks. Every slot that they do not own holds NaN."""

    def __init__(self, *sequences):
        self.queries, self.lengths = map(list, zip(*sequences, strict=True))
        self.ends = list(accumulate(self.queries))
        self.tokens = self.ends[-1]
        width = max(self.lengths) // BLOCK_SIZE + 2
        self.table = torch.randperm(len(sequences) * width, dtype=torch.int32).view(-1, width)
        self.slots = torch.tensor(
            [
                row[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                for row, length in zip(self.table.tolist(), self.lengths, strict=True)
                for position in range(length)
            ]
        )

    def empty(self, heads, size, dtype):
        return torch.full((self.table.numel(), BLOCK_SIZE, heads, size), torch.nan, dtype=dtype)

    def on_device(self):
        """The keyword arguments of the sparse kernels."""
        ends, lengths = torch.tensor([self.ends, self.lengths], dtype=torch.int32)
        return {"block_table": self.table, "query_ends": ends, "kv_lengths": lengths}

    def visible(self):
        """For each query, the rows that it may see of all the sequences' keys laid end to end."""
        starts = [0, *accumulate(self.lengths)]
        for start, queries, length in zip(starts, self.queries, self.lengths, strict=False):
            for seen in range(length - queries + 1, length + 1):
                yield slice(start, start + seen)
