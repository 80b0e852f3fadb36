"""What `ascend-zoo doctor` tells the code that configures a server, when a launch is only planned."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ascend_zoo.checkpoint import Format
from ascend_zoo.parallel import Hardware, Layout


class Host(NamedTuple):
    devices: int
    memory: int  # of one device
    hardware: Hardware


@dataclass
class Planning:
    host: Host | None  # None for this machine's CPU
    assumed_format: Callable[[Any], Format | None]  # for a ModelConfig whose folder cannot tell
    elsewhere: bool = False  # the host is not this machine, whose own memory then does not count
    listed: dict[Layout, Any] = field(default_factory=dict)  # each stage's models, since listing is slow
    fault: str | None = None  # why the layout would have been refused

    @contextmanager
    def active(self) -> Iterator[None]:
        token = planning.set(self)
        try:
            yield
        finally:
            planning.reset(token)


planning: ContextVar[Planning | None] = ContextVar("planning", default=None)
