"""Runs the application on uvicorn, on a socket that the supervisor owns."""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Iterator
from typing import Any, cast

import uvicorn

from onnxserve.transports.http.app import HttpApp
from onnxserve.transports.http.connection import Connection, ConnectionLimits

_SWEEP_INTERVAL_S = 0.25


class _EmbeddedServer(uvicorn.Server):
    """Leaves signals to the worker, and says when it accepts connections."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.accepting = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.accepting.set()


class HttpServer:
    def __init__(self, app: HttpApp, limits: ConnectionLimits) -> None:
        self._server = _EmbeddedServer(
            uvicorn.Config(
                app.fastapi,
                http=cast(Any, functools.partial(Connection, app.respond, limits)),
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                server_header=False,
            )
        )

    async def start(self, listener: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listener]))
        await self._server.accepting.wait()
        self._sweep()

    def _sweep(self) -> None:
        """One timer for all connections costs less than one for each request."""
        now = time.monotonic()
        for connection in list(self._server.server_state.connections):
            cast(Connection, connection).close_if_overdue(now)
        asyncio.get_running_loop().call_later(_SWEEP_INTERVAL_S, self._sweep)

    async def drain(self) -> None:
        """Stops accepting, and returns when the requests in flight have been answered."""
        self._server.should_exit = True
        await self._serving
