"""What `ascend-zoo doctor` tells the code that configures a server, when no server is to be started."""

from collections.abc import Callable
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
    """It reaches our hooks inside `additional_config`, which vLLM passes on unread."""

    host: Host | None  # None for this machine's CPU
    assumed_format: Callable[[Any], Format | None]  # the format to assume for a ModelConfig, if any
    elsewhere: bool = False  # the host is not this machine, whose own memory then does not count
    listed: dict[Layout, Any] = field(default_factory=dict)  # each stage's models, since listing is slow
    fault: str | None = None  # why the layout would have been refused

    def note_fault(self, fault: str) -> None:
        self.fault = fault
