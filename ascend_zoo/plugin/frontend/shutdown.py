"""Keeps an open connection from holding up the API server's exit."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ascend_zoo.plugin import exits

GRACE_SECONDS = 5


@dataclass
class BoundedShutdown:
    """ASGI middleware, since vLLM has no flag for this setting of uvicorn's.

    Once the engine has stopped, uvicorn waits for every connection without limit. vLLM often fails to tell
    an open stream that the engine is gone, and a client may stall, so the process would stay for ever.
    """

    app: Callable[..., Awaitable[None]]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            scope["app"].state.server.config.timeout_graceful_shutdown = GRACE_SECONDS
            exits.listen()
        await self.app(scope, receive, send)
