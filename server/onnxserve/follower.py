"""A worker's end of the control channel, in a process of its own or in an engine."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from onnxserve import child
from onnxserve.control import messages as control
from onnxserve.control.channel import Channel
from onnxserve.control.tls import UnusableTls
from onnxserve.telemetry.logs import dropped_log_lines
from onnxserve.wiring import Owner, Wiring

log = logging.getLogger(__name__)


class Follower:
    """Has the serving parts follow the supervisor's messages."""

    def __init__(
        self,
        channel: Channel,
        board: memoryview,
        start: control.Start,
        use_tls: Callable[[control.TlsFiles], None] = lambda _: None,
    ) -> None:
        """`use_tls` hears of certificates that may have changed, and may raise UnusableTls."""
        self.drain: asyncio.Future[control.Drain] = asyncio.get_running_loop().create_future()
        owner = Owner(channel.send, channel.ask, board, start.cache_dir)
        self.wiring = Wiring(start.settings, start.resources, owner)
        self.wiring.gate.set_keys(start.credentials.api_keys, start.credentials.admin_tokens)
        self._channel = channel
        self._use_tls = use_tls

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        wiring = self.wiring
        async with asyncio.TaskGroup() as tasks:
            beat = child.beat(self._channel, wiring.memory, wiring.each_second)
            background = [
                tasks.create_task(each)
                for each in (self._listen(), beat, wiring.reconciler.run(), wiring.links.run())
            ]
            yield
            for task in background:
                task.cancel()

    async def _listen(self) -> None:
        await self._channel.listen(self._hear, self._answer)
        self._hear(control.Drain(is_shutdown=False))  # The supervisor has died.

    def _hear(self, message: object) -> None:
        if isinstance(message, control.Drain) and not self.drain.done():
            self.drain.set_result(message)
        elif isinstance(message, control.NewLink):
            self.wiring.links.add_link(message, *self._channel.take_files())
        elif isinstance(message, control.ProcessEnded):
            self.wiring.links.process_ended(message)
        elif isinstance(message, control.Credentials):
            self.wiring.gate.set_keys(message.api_keys, message.admin_tokens)
            try:
                if message.tls:
                    self._use_tls(message.tls)
            except UnusableTls as error:  # The supervisor could use them, so this worker is ill.
                log.error("%s; replacing this worker", error)
                self._channel.send(control.Leaving())

    async def _answer(self, question: object) -> object:
        if isinstance(question, control.Changes):
            self.wiring.want(question)
            return None
        statistics = self.wiring.changed_statistics()
        statistics.dropped_log_lines = dropped_log_lines()
        return statistics
