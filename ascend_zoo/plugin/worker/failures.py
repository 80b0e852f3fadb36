"""Keeps ranks consistent after a failure: either all of them end, or all refuse the call and go on."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ascend_zoo.log import logger
from ascend_zoo.plugin import exits

Method = TypeVar("Method", bound=Callable[..., Any])
GRACE_SECONDS = 10  # in an orderly shutdown, this process has ended by then


def watch_neighbour() -> None:
    """End this process if another rank dies, since vLLM watches only the workers that one process started.

    Each rank waits for a message that the next rank never sends. The wait fails when that rank dies.
    """
    group: Any = dist.new_group(timeout=timedelta(days=36500))
    neighbour = (dist.get_rank() + 1) % dist.get_world_size()

    def watch() -> None:
        with suppress(RuntimeError):
            dist.recv(torch.zeros(1), neighbour, group)
        time.sleep(GRACE_SECONDS)
        logger.error("Rank %d has ended, so this one ends too", neighbour)
        exits.leave(f"Rank {neighbour} has ended. The cause is in the log of the host that ran it.")
        os._exit(1)

    threading.Thread(target=watch, daemon=True, name="neighbour").start()


def fatal(method: Method) -> Method:
    """End the process on an error. vLLM may only log it, and then the other ranks would wait for ever."""

    @wraps(method)
    def guarded(worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(worker, *args, **kwargs)
        except BaseException as error:
            exits.leave()
            if worker.parallel_config.world_size_across_dp == 1 or not isinstance(error, Exception):
                raise
            logger.exception("This rank failed, so it ends")
            os._exit(1)

    return cast(Method, guarded)


def refusable(method: Method) -> Method:
    """For a call that all ranks may refuse with a ValueError. Only the last rank raises it: vLLM stops
    reading replies at the first error, and would mistake the unread ones for replies to its next call."""

    @wraps(method)
    def guarded(worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(worker, *args, **kwargs)
        except ValueError:
            if worker.rank == worker.parallel_config.world_size - 1:
                raise
            return False

    return cast(Method, guarded)
