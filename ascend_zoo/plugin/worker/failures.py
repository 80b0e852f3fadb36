"""What a failure on one rank does to the others: all end, or all refuse and go on."""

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
    """vLLM watches only the workers that one process started. So each rank waits on the next for a
    message that never comes: the wait fails when that rank's process ends, and the end goes round."""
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
    """vLLM only logs an error on a rank that does not reply, and the others would wait for it for ever."""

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
    """For a call that all ranks refuse alike. Only the last raises, since vLLM reads their replies until
    one fails, and would take the rest for the next call's."""

    @wraps(method)
    def guarded(worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(worker, *args, **kwargs)
        except ValueError:
            if worker.rank == worker.parallel_config.world_size - 1:
                raise
            return False

    return cast(Method, guarded)
