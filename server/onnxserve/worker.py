"""One complete server process: the serving parts, their listeners and a control channel.

The supervisor runs it as `python -m onnxserve.worker FD`, where FD is the control channel.
"""

import gc
import signal

if __name__ == "__main__":
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is the supervisor's to answer.

import asyncio
import functools
import logging
import socket
from typing import Protocol

from onnxserve import child
from onnxserve.config.settings import Settings
from onnxserve.control import messages as control
from onnxserve.control.channel import Channel
from onnxserve.follower import Follower
from onnxserve.runtime.providers import installation_warning
from onnxserve.transports.grpc.calls import Calls
from onnxserve.transports.http.connection import Connection
from onnxserve.transports.listener import Listener
from onnxserve.wiring import Wiring

log = logging.getLogger("onnxserve.worker")


class GrpcServer(Protocol):
    def use_tls(self, tls: control.TlsFiles) -> None:
        """For new connections. The first call comes before `start`."""

    async def start(self, bound: socket.socket) -> None:
        """Raises StartupFailed."""

    async def drain(self) -> None:
        """Stops accepting, and returns when the calls in flight have ended."""


class Worker:
    def __init__(self, channel: Channel, board: memoryview, start: control.Start) -> None:
        settings = start.settings
        self._channel = channel
        self._start = start
        self._follower = Follower(channel, board, start, self._use_tls)
        self.wiring = wiring = self._follower.wiring
        self._http_socket, self._grpc_socket = (socket.socket(fileno=fd) for fd in start.port_fds)
        address, grpc_port, *_ = self._grpc_socket.getsockname()
        self._app = wiring.http_app(address, grpc_port)
        self._http = Listener(settings, "http/1.1")
        self._grpc = _grpc_server(wiring, settings, wiring.grpc_calls(address))
        self._tls: control.TlsFiles | None = None
        if start.credentials.tls:
            self._use_tls(start.credentials.tls)

    async def serve(self) -> None:
        """Returns once it has drained."""
        async with self._follower.following():
            if self._start.is_replacement:
                await self.wiring.reconciler.has_caught_up.wait()
                await self._channel.ask(control.CaughtUp())
            await self._grpc.start(self._grpc_socket)
            connect = functools.partial(Connection, self._app, self._http)
            await self._http.start(self._http_socket, connect)
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._on_sigterm)
            self._channel.send(control.Accepting())
            await self._finish(await self._follower.drain)

    def _use_tls(self, tls: control.TlsFiles) -> None:
        if tls != self._tls:
            self._http.use_tls(tls)
            self._grpc.use_tls(tls)
            self._tls = tls

    def _on_sigterm(self) -> None:
        """systemd signals every process at once; the supervisor's Drain then follows by itself."""
        self._channel.send(control.Leaving())

    async def _finish(self, drain: control.Drain) -> None:
        settings = self._start.settings
        self._http.keeps_alive = False
        if drain.is_shutdown:
            self.wiring.service.begin_stopping()
            await asyncio.sleep(settings.drain_delay_s)
        self.wiring.service.begin_closing()
        try:
            async with asyncio.timeout(settings.drain_timeout_s):
                await asyncio.gather(self._http.drain(), self._grpc.drain())
        except TimeoutError:
            log.warning("work in flight did not finish within --drain-timeout, and was cut off")


def _grpc_server(wiring: Wiring, settings: Settings, calls: Calls) -> GrpcServer:
    """Only the chosen one is imported."""
    if settings.grpc_engine == "grpcio":
        from onnxserve.transports.grpc.grpcio_engine import GrpcioServer

        return GrpcioServer(wiring.grpc_methods(), settings, calls)
    from onnxserve.transports.grpc.nghttp2_engine import Nghttp2Server

    return Nghttp2Server(wiring.grpc_methods(), settings, calls, wiring.turns.at_end)


async def _live(channel: Channel, board: memoryview, start: control.Start) -> None:
    if warning := installation_warning():
        log.warning(warning)
    worker = Worker(channel, board, start)
    child.tune_interpreter(loads_often=start.settings.is_on_demand)
    await worker.serve()
    worker.wiring.observer.close()


if __name__ == "__main__":
    child.run(_live)
