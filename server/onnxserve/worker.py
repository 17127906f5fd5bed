"""One complete server process: an engine, its listeners and a control channel.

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
from onnxserve.control.tls import UnusableTls
from onnxserve.engine import Engine, Owner
from onnxserve.runtime.providers import installation_warning
from onnxserve.telemetry.logs import dropped_log_lines
from onnxserve.transports.grpc.calls import Calls
from onnxserve.transports.http.connection import Connection
from onnxserve.transports.listener import Listener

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
        self._drain: asyncio.Future[control.Drain] = asyncio.get_running_loop().create_future()
        owner = Owner(channel.send, channel.ask, board, start.cache_dir)
        self.engine = engine = Engine(settings, start.resources, owner)
        self._grpc_socket = socket.socket(fileno=start.grpc_socket_fd)
        address, grpc_port, *_ = self._grpc_socket.getsockname()
        self._app = engine.http_app(address, grpc_port)
        self._http = Listener(settings, "http/1.1")
        self._grpc = _grpc_server(engine, settings, engine.grpc_calls(address))
        self._tls: control.TlsFiles | None = None
        self._use(start.credentials)

    async def serve(self) -> None:
        """Returns once it has drained."""
        async with asyncio.TaskGroup() as tasks:
            engine = self.engine
            beat = child.beat(self._channel, engine.memory, engine.each_second)
            background = [
                tasks.create_task(each)
                for each in (self._listen(), beat, engine.reconciler.run(), engine.links.run())
            ]
            if self._start.is_replacement:
                await self.engine.reconciler.has_caught_up.wait()
                await self._channel.ask(control.CaughtUp())
            await self._grpc.start(self._grpc_socket)
            connect = functools.partial(Connection, self._app, self._http)
            await self._http.start(socket.socket(fileno=self._start.http_socket_fd), connect)
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._on_sigterm)
            self._channel.send(control.Accepting())
            await self._finish(await self._drain)
            for task in background:
                task.cancel()

    async def _listen(self) -> None:
        await self._channel.listen(self._hear, self._answer)
        self._hear(control.Drain(is_shutdown=False))  # The supervisor has died.

    def _hear(self, message: object) -> None:
        if isinstance(message, control.Drain) and not self._drain.done():
            self._drain.set_result(message)
        elif isinstance(message, control.NewLink):
            self.engine.links.add_link(message, *self._channel.take_files())
        elif isinstance(message, control.ProcessEnded):
            self.engine.links.process_ended(message)
        elif isinstance(message, control.Credentials):
            try:
                self._use(message)
            except UnusableTls as error:  # The supervisor could use them, so this worker is ill.
                log.error("%s; replacing this worker", error)
                self._channel.send(control.Leaving())

    def _use(self, credentials: control.Credentials) -> None:
        self.engine.gate.set_keys(credentials.api_keys, credentials.admin_tokens)
        if (tls := credentials.tls) and tls != self._tls:
            self._http.use_tls(tls)
            self._grpc.use_tls(tls)
            self._tls = tls

    async def _answer(self, question: object) -> object:
        if isinstance(question, control.Changes):
            self.engine.want(question)
            return None
        statistics = self.engine.changed_statistics()
        statistics.dropped_log_lines = dropped_log_lines()
        return statistics

    def _on_sigterm(self) -> None:
        """systemd signals every process at once; the supervisor's Drain then follows by itself."""
        self._channel.send(control.Leaving())

    async def _finish(self, drain: control.Drain) -> None:
        settings = self._start.settings
        self._http.keeps_alive = False
        if drain.is_shutdown:
            self.engine.service.begin_stopping()
            await asyncio.sleep(settings.drain_delay_s)
        self.engine.service.begin_closing()
        try:
            async with asyncio.timeout(settings.drain_timeout_s):
                await asyncio.gather(self._http.drain(), self._grpc.drain())
        except TimeoutError:
            log.warning("work in flight did not finish within --drain-timeout, and was cut off")


def _grpc_server(engine: Engine, settings: Settings, calls: Calls) -> GrpcServer:
    """Only the chosen one is imported."""
    if settings.grpc_engine == "grpcio":
        from onnxserve.transports.grpc.grpcio_engine import GrpcioServer

        return GrpcioServer(engine.grpc_methods(), settings, calls)
    from onnxserve.transports.grpc.nghttp2_engine import Nghttp2Server

    return Nghttp2Server(engine.grpc_methods(), settings, calls, engine.turns.at_end)


async def _live(channel: Channel, board: memoryview, start: control.Start) -> None:
    if warning := installation_warning():
        log.warning(warning)
    worker = Worker(channel, board, start)
    child.tune_interpreter(loads_often=start.settings.is_on_demand)
    await worker.serve()
    worker.engine.observer.close()


if __name__ == "__main__":
    child.run(_live)
