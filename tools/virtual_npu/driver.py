"""Python's side of driver.c."""

import ctypes
import os

import torch

library = ctypes.PyDLL("libvirtualnpu.so")
library.virtual_thread.restype = ctypes.c_void_p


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


def note(kind: str, name: str) -> None:
    if library.virtual_note(kind.encode(), name.encode()):
        raise OSError("virtual-npu: cannot write the trace")


def make_way_for_torch_npu() -> None:
    # The queue would launch on a thread of its own, out of reach of the caller's flags.
    os.environ["TASK_QUEUE_ENABLE"] = "0"
    if torch.version.cuda:
        # A CUDA build has claimed allocator option names that torch_npu registers again while loading,
        # which aborts the process.
        symbol = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
        keys = ctypes.CDLL("libc10.so")[symbol]
        keys.restype = ctypes.c_void_p
        library.virtual_clear_set(ctypes.c_void_p(keys()))
