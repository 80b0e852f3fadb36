"""A second queue of device work, beside the steps. Its work runs in the order given."""

from collections.abc import Callable
from typing import Any

from ascend_zoo.runtime.device import npu


class Lane:
    """A CPU has no second queue, and does the work at once."""

    def run(self, work: Callable[[], None]) -> Any:
        """Queue work that follows all steps queued so far. Returns a mark of its end."""
        work()

    def has_passed(self, mark: Any) -> bool:
        return True

    def hold_steps(self, mark: Any) -> None:
        """Steps queued from now on wait for the mark. The host does not."""


class NpuLane(Lane):
    def __init__(self) -> None:
        self.stream = npu().Stream()

    def run(self, work: Callable[[], None]) -> Any:
        self.stream.wait_stream(npu().current_stream())
        with npu().stream(self.stream):
            work()
        return self.stream.record_event()

    def has_passed(self, mark: Any) -> bool:
        return mark.query()

    def hold_steps(self, mark: Any) -> None:
        npu().current_stream().wait_event(mark)
