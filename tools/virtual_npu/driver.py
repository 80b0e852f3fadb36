"""Python's side of driver.c."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

SHARED_ALLOCATOR_OPTIONS = {
    "expandable_segments",
    "garbage_collection_threshold",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "pinned_use_background_threads",
    "roundup_power2_divisions",
}

library = ctypes.PyDLL("libvirtualnpu.so")
library.virtual_thread.restype = ctypes.c_void_p
one_issuer = threading.Lock()


class Flags(ctypes.Structure):
    """The driver's state for one thread."""

    _fields_ = (
        ("inside", ctypes.c_int),  # a wrapper is running, and its results will be given values
        ("worked", ctypes.c_int),  # it has launched or copied something
        ("capturing", ctypes.c_int),
        ("updating", ctypes.c_int),
        ("stalled", ctypes.c_int),  # a replay awaits an event that has not been recorded
    )


def flags() -> Flags:
    """The calling thread's flags."""
    return Flags.from_address(library.virtual_thread())


@contextmanager
def issuing() -> Iterator[None]:
    """Around a wrapper's call. What it leaves in torch_npu's task queue is launched before the block ends."""
    own = flags()
    with one_issuer:
        library.virtual_issue()
        own.inside, own.worked = True, False
        try:
            yield
            drain_queue()
        finally:
            own.inside = False


def drain_queue() -> None:
    if torch.npu.is_initialized():
        npu = sys.modules["torch_npu"]._C
        npu._npu_getCurrentRawStream(npu._npu_getDevice())


def note(kind: str, name: str) -> None:
    if library.virtual_note(kind.encode(), name.encode()):
        raise OSError("virtual-npu: cannot write the trace")


def make_way_for_torch_npu() -> None:
    if torch.version.cuda:
        forget_cuda_allocator_options()


def forget_cuda_allocator_options() -> None:
    """A CUDA build claims option names that torch_npu claims again while loading, which aborts the process.

    torch cannot unregister a name, so this walks its libstdc++ unordered_set and spoils CUDA's in place.
    """
    symbol = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
    keys = ctypes.CDLL("libc10.so")[symbol]
    keys.restype = ctypes.c_void_p
    words = (ctypes.c_size_t * 3).from_address
    _, _, node = words(keys())
    while node:
        node, text, length = words(node)
        if ctypes.string_at(text, length).decode() not in SHARED_ALLOCATOR_OPTIONS:
            ctypes.memset(text, ord("#"), length)
