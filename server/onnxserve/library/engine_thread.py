"""A server's supervisor and its one worker, on an event loop in a thread of the program.

On a loop of their own, nothing of theirs is left in the program's, and the program's blocking calls
hold up no model.
"""

import asyncio
import concurrent.futures.thread
import contextlib
import dataclasses
import gc
import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

from onnxserve.control import messages as control
from onnxserve.control import run_board
from onnxserve.control.bridge import Bridge
from onnxserve.control.channel import Channel
from onnxserve.core.errors import CommandFailed, StartupFailed
from onnxserve.follower import Follower
from onnxserve.library.engine_settings import read_settings
from onnxserve.library.keywords import with_keywords
from onnxserve.repository.cache import Cache
from onnxserve.repository.catalog import Catalog
from onnxserve.runtime.providers import installation_warning
from onnxserve.supervisor.child_process import ChildProcess
from onnxserve.supervisor.control_plane import ControlPlane
from onnxserve.supervisor.credentials import CredentialFiles
from onnxserve.transports.http.asgi import ANY_ADDRESS, AsgiRoutes

log = logging.getLogger(__name__)


class LocalWorker:
    """What the supervisor takes for a worker's process. Make it on the engine's loop."""

    def __init__(
        self,
        channel: Channel,
        board: memoryview,
        start: control.Start,
        on_failure: Callable[[], None],
    ) -> None:
        self.pid = os.getpid()
        self.settings = start.settings
        self.bridge = Bridge()
        self.drain_timeout_s = start.settings.drain_timeout_s
        self._follower = Follower(channel, board, start)
        self.wiring = self._follower.wiring
        self.asgi = AsgiRoutes(self.wiring.http_app(ANY_ADDRESS, grpc_port=None), self.bridge)
        self._working = asyncio.create_task(self._work(channel, on_failure))

    def kill(self) -> None:
        if not self._follower.drain.done():
            self._follower.drain.set_result(control.Drain(is_shutdown=True))

    async def wait(self) -> int:
        await asyncio.shield(self._working)
        return 0

    async def _work(self, channel: Channel, on_failure: Callable[[], None]) -> None:
        with contextlib.closing(channel):
            try:
                async with self._follower.following():
                    channel.send(control.Accepting())
                    await self._follower.drain
                    await self.bridge.drain(self.drain_timeout_s)
            except Exception:
                log.exception("the engine has failed, and stops")
                on_failure()
                await self.bridge.drain(0)
            await self.wiring.unload()


class EngineThread(threading.Thread):
    """It runs once. `started` and `ended` are settled by the thread, and cannot be cancelled."""

    def __init__(self, sources: list[str], flags: Mapping[str, list[str]]) -> None:
        super().__init__(name="onnxserve", daemon=True)
        self.worker: LocalWorker | None = None  # While it serves.
        self.started, self.ended, self._is_to_stop = _future(), _future(), _future()
        self._sources, self._flags = sources, flags
        self._closing = contextlib.ExitStack()  # Unwound once the loop has closed.
        self.start()

    async def stop(self) -> None:
        self._ask_to_stop()
        await asyncio.wrap_future(self.ended)
        self.join()

    def stop_at_once(self) -> None:
        """Blocks. Calls in flight fail."""
        if worker := self.worker:
            worker.drain_timeout_s = 0
        self._ask_to_stop()
        self.join()

    def _ask_to_stop(self) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._is_to_stop.set_result(None)

    def run(self) -> None:
        failure = "the engine was stopped before it was ready"
        try:
            with self._closing, asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._live())
        except CommandFailed as error:
            failure = with_keywords(str(error))
        except Exception as error:
            log.exception("the engine has failed")
            failure = f"internal error, which has been logged: {error!r}"
        finally:
            self.worker = None
            # The parts refer to each other, and hold mapped files and the threads of sessions.
            gc.collect()
            if not self.started.done():
                self.started.set_result(StartupFailed(failure))
            self.ended.set_result(None)

    async def _live(self) -> None:
        if warning := installation_warning():
            log.warning(warning)
        settings, sources = read_settings(self._sources, self._flags)
        credentials, catalog = CredentialFiles(settings), Catalog(sources, settings)
        cache = Cache(settings.cache_dir, settings.max_cache_bytes)
        workers: list[LocalWorker] = []

        async def start_worker(start: control.Start) -> ChildProcess:
            start = dataclasses.replace(
                start, resources=dataclasses.replace(start.resources, is_guest=True)
            )
            ours, theirs = await self._channels()
            channels.callback(ours.close)
            channels.callback(theirs.close)
            board = run_board.private_board()
            workers.append(worker := LocalWorker(theirs, board, start, plane.stop))
            self._closing.callback(worker.wiring.close_threads)
            return ChildProcess(worker, ours, board)

        async def serve() -> None:
            await plane.start()
            self.worker = workers[0]
            self.started.set_result(None)
            await plane.follow_sources()

        plane = ControlPlane(settings, catalog, cache, credentials, start_worker)
        self._closing.callback(plane.close_threads)
        stopping = asyncio.create_task(self._stop_when_asked(plane))
        with contextlib.ExitStack() as channels:
            channels.callback(stopping.cancel)
            await plane.run(serve())

    async def _stop_when_asked(self, plane: ControlPlane) -> None:
        await asyncio.wrap_future(self._is_to_stop)
        plane.stop()

    async def _channels(self) -> tuple[Channel, Channel]:
        """The two ends of one. Raises OSError."""
        one, other = [
            await Channel.open(self._closing.enter_context(end)) for end in socket.socketpair()
        ]
        for channel, end in zip((one, other), socket.socketpair(), strict=True):
            channel.file_socket = end
            end.setblocking(False)
        return one, other


def _future() -> concurrent.futures.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


def _stop_forgotten_engines() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, EngineThread):
            thread.stop_at_once()


# At exit, concurrent.futures refuses new work and waits for the runs on its threads. `atexit` comes
# after that. This hook is the one that it uses itself, and the last registered is the first called.
threading._register_atexit(_stop_forgotten_engines)  # type: ignore[attr-defined]
