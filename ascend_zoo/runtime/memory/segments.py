"""A model of torch_npu's caching allocator, which takes whole segments from the device and keeps them."""

from bisect import bisect_left, insort
from collections.abc import Callable

from ascend_zoo.kernels.collective import MIB, align
from ascend_zoo.runtime.environment import EXPANDABLE, allocator_settings


class Segments:
    """Best fit, in one pool for sizes up to 1 MiB and in another for the rest."""

    def __init__(self) -> None:
        self.expandable = EXPANDABLE in allocator_settings()
        self.ends = {False: 0, True: 0}  # of each pool's addresses
        self.reserved = 0
        self.pools: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # free (size, address), sorted

    def take(self, size: int) -> Callable[[], None]:
        """Allocate `size` bytes. Returns the function that frees them."""
        size = align(size + 32, 512)  # the vendor pads each tensor
        small = size <= MIB
        pool = self.pools[small]
        while (place := bisect_left(pool, (size, 0))) == len(pool):
            self.grow(size, small)
        room, address = pool.pop(place)
        if room - size > (0 if small or self.expandable else MIB):
            insort(pool, (room - size, address + size))
            room = size
        return lambda: release(pool, room, address)

    def grow(self, size: int, small: bool) -> None:
        """Reserve more memory: extend the expandable segment, or else add a segment that touches no other."""
        room = 2 * MIB if small else 20 * MIB
        if not self.expandable and size >= 10 * MIB:
            room = align(size, 2 * MIB)
        release(self.pools[small], room, self.ends[small])
        self.ends[small] += room + (not self.expandable)
        self.reserved += room


def release(pool: list[tuple[int, int]], size: int, address: int) -> None:
    """Return a range to the pool, merged with any free neighbours."""
    for room, start in [(room, start) for room, start in pool if address in (start + room, start - size)]:
        pool.remove((room, start))
        size, address = size + room, min(address, start)
    insort(pool, (size, address))
