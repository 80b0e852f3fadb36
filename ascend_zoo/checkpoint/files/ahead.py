"""Reads tensors on other threads, in a listing's order, while earlier ones are converted and copied."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

Index = tuple[slice, ...]
THREADS = 4  # a network file system wants several reads in flight
MAX_PENDING = 16 << 20  # no further read starts while this many elements are read ahead


class Read(NamedTuple):
    name: str
    part: Index
    values: int


class ReadAhead:
    def __init__(self, fetch: Callable[[str, Index], Tensor], plan: Iterable[Read] = ()) -> None:
        self.fetch, self.plan, self.pool = fetch, deque(plan), ThreadPoolExecutor(THREADS, "read")
        self.started: deque[tuple[Read, Future[Tensor]]] = deque()
        self.pending = 0
        self.start_more()

    def start_more(self) -> None:
        while self.plan and self.pending < MAX_PENDING:
            read = self.plan.popleft()
            self.started.append((read, self.pool.submit(self.fetch, read.name, read.part)))
            self.pending += read.values

    def take(self, name: str, part: Index) -> Tensor:
        """The next tensor of the plan. Any other is read at once, on this thread."""
        if not self.started or self.started[0][0][:2] != (name, part):
            return self.fetch(name, part)
        read, future = self.started.popleft()
        self.pending -= read.values
        self.start_more()
        return future.result()

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
