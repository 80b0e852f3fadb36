"""A model of torch_npu's caching allocator, which takes whole segments from the device and keeps them."""

from bisect import bisect_left, insort
from collections.abc import Callable

from ascend_zoo.kernels.collective import MIB


class Segments:
    """Best fit, in one pool for sizes up to 1 MiB and in another for the rest."""

    def __init__(self) -> None:
        self.reserved = 0
        self.pools: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # free (size, address), sorted

    def take(self, size: int) -> Callable[[], None]:
        """Returns the function that gives it back."""
        size = -(-(size + 32) // 512) * 512  # the vendor pads each tensor
        small = size <= MIB
        pool = self.pools[small]
        if (place := bisect_left(pool, (size, 0))) < len(pool):
            room, address = pool.pop(place)
        else:
            room = 20 * MIB if MIB < size < 10 * MIB else size + -size % (2 * MIB)
            address = 2 * self.reserved  # with a gap, since segments never merge
            self.reserved += room
        if room - size > (0 if small else MIB):
            insort(pool, (room - size, address + size))
            room = size
        return lambda: release(pool, room, address)


def release(pool: list[tuple[int, int]], size: int, address: int) -> None:
    for room, start in [(room, start) for room, start in pool if address in (start + room, start - size)]:
        pool.remove((room, start))
        size, address = size + room, min(address, start)
    insort(pool, (size, address))
