"""Runs the application on uvicorn, on a socket that the supervisor owns."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn

from onnxserve.transports.http.app import HttpApp

# Longer than common balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 75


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
    def __init__(self, app: HttpApp) -> None:
        self._server = _EmbeddedServer(
            uvicorn.Config(
                app,
                interface="asgi3",
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                # Its warnings are one per malformed request, which any caller could make a flood.
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )

    async def start(self, listener: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listener]))
        await self._server.accepting.wait()

    async def drain(self) -> None:
        """Stops accepting, and returns when the requests in flight have been answered."""
        self._server.should_exit = True
        await self._serving
