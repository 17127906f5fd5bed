"""Carries control messages between the supervisor and a child, and pairs up answers."""

import asyncio
import itertools
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from onnxserve.core.errors import ServeError, Unavailable

log = logging.getLogger(__name__)

_LENGTH_PREFIX_BYTES = 4
_MAX_FILES_PER_MESSAGE = 2


@dataclass(frozen=True, slots=True)
class _Question:
    number: int
    content: object


@dataclass(frozen=True, slots=True)
class _Answer:
    number: int
    content: object  # An exception here is raised to the asker.


class Channel:
    """Messages over one end of a socket pair. Both ends are ours, so pickle is safe."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.file_socket: socket.socket | None = None  # asyncio's streams cannot carry files.
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        """Does nothing once the other process has gone; `receive` reports that."""
        if not self._writer.is_closing():
            payload = pickle.dumps(message)
            self._writer.write(len(payload).to_bytes(_LENGTH_PREFIX_BYTES, "big") + payload)

    def send_files(self, message: object, fds: Sequence[int]) -> None:
        """On that message the other side must call `take_files`. Raises OSError."""
        if self.file_socket is None:
            raise BrokenPipeError
        socket.send_fds(self.file_socket, [b"."], fds)
        self.send(message)

    def take_files(self) -> list[int]:
        assert self.file_socket
        return socket.recv_fds(self.file_socket, 1, _MAX_FILES_PER_MESSAGE)[1]

    def close(self) -> None:
        """At once. `listen` then returns, at both ends."""
        self._writer.transport.abort()
        self.close_file_socket()

    def close_file_socket(self) -> None:
        if self.file_socket:
            self.file_socket.close()
            self.file_socket = None

    async def ask(self, question: object) -> Any:
        """Both ends must be in `listen`. Raises Unavailable if the other process goes first."""
        if self._writer.is_closing():
            raise Unavailable("the server is shutting down")
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        self.send(_Question(number, question))
        try:
            return await self._asked[number]
        finally:
            del self._asked[number]

    async def listen(
        self, on_message: Callable[[object], None], answer: Callable[[object], Awaitable[object]]
    ) -> None:
        """Returns once the other process has gone."""
        while (message := await self.receive()) is not None:
            if isinstance(message, _Question):
                task = asyncio.create_task(self._answer(message, answer))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)
            elif isinstance(message, _Answer):
                self._settle(message.number, message.content)
            else:
                on_message(message)
        self._writer.close()
        for number in self._asked:
            self._settle(number, Unavailable("the server is shutting down"))

    async def receive(self) -> object | None:
        """The next message, or None once the other process has gone."""
        try:
            prefix = await self._reader.readexactly(_LENGTH_PREFIX_BYTES)
            payload = await self._reader.readexactly(int.from_bytes(prefix, "big"))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        message: object = pickle.loads(payload)
        return message

    async def _answer(
        self, question: _Question, answer: Callable[[object], Awaitable[object]]
    ) -> None:
        try:
            content = await answer(question.content)
        except ServeError as error:
            content = error
        except Exception:
            log.exception("a %s failed", type(question.content).__name__)
            content = RuntimeError("the other process has logged the cause")
        self.send(_Answer(question.number, content))

    def _settle(self, number: int, content: object) -> None:
        waiting = self._asked.get(number)
        if waiting is not None and not waiting.done():
            if isinstance(content, Exception):
                waiting.set_exception(content)
            else:
                waiting.set_result(content)
