"""Graphs: a capture records tasks without running them, and a replay runs them."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch

from virtual_npu.stream import BLOCKED, Task, stream

groups: WeakKeyDictionary[object, list[Task]] = WeakKeyDictionary()  # by task group handle


def begin_recording(*_: object) -> None:
    stream.recordings.append([])


def end_capture(_: None, graph: Any) -> None:
    graph.tasks = stream.recordings[0]
    stream.recordings.clear()  # a capture that failed may have left a group open


def end_group(handle: object, *_: object) -> None:
    tasks = groups[handle] = stream.recordings.pop()
    stream.submit(lambda: [task() for task in tasks])


def begin_update(_: None, side: object, handle: object) -> None:
    groups[handle].clear()
    stream.recordings.append(groups[handle])


def signal(event: Any, recorded: bool) -> None:
    event.recorded = recorded


def record_event(_: None, event: Any, *stream_: object) -> None:
    # Outside a capture the event comes from the update's own stream, which no replay holds up.
    if stream.recordings:
        stream.submit(partial(signal, event, True))
    else:
        signal(event, True)
        stream.run()


def wait_for_event(_: None, event: Any, *stream_: object) -> None:
    if stream.recordings:
        stream.submit(lambda: event.recorded or BLOCKED)


def after(owner: object, name: str, action: Callable[..., object]) -> None:
    """Follow each call of `owner.name` with `action(result, *arguments)`."""
    real = getattr(owner, name)

    @wraps(real)
    def wrapper(*args: object, **kwargs: object) -> object:
        result = real(*args, **kwargs)
        action(result, *args)
        return result

    setattr(owner, name, wrapper)


def install() -> None:
    graph, event, module = torch.npu.NPUGraph, torch.npu.ExternalEvent, torch.npu.graphs
    after(graph, "capture_begin", begin_recording)
    after(graph, "capture_end", end_capture)
    after(graph, "replay", lambda _, self: stream.run(self.tasks))
    after(module, "_graph_task_group_begin", begin_recording)
    after(module, "_graph_task_group_end", end_group)
    after(module, "_graph_task_update_begin", begin_update)
    after(module, "_graph_task_update_end", lambda *_: stream.recordings.pop())
    event.recorded = False
    after(event, "record", record_event)
    after(event, "wait", wait_for_event)
    after(event, "reset", lambda _, self, *__: stream.submit(partial(signal, self, False)))
