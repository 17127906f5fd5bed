"""The line between a worker and a model process. A turn's messages cross it in one write.

They are tuples that begin with one of the kinds below, since a class costs more to pickle than
a small model does to run. A group is the requests that the worker sent as one; its members have
the numbers from its own on.
"""

import asyncio
import logging
import os
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

from onnxserve.control.shared_tensors import SharedTensors

log = logging.getLogger(__name__)

RUN = 0  # From the worker: queue some members of a group.
LEAVE = 1  # From the worker: a member's caller has gone.
DONE = 2  # From the model process: the outcomes of some members of a group.
KEEP = 3  # From the worker: the members whose steps of a sequence count, since they are answered.
UNDO = 4  # From the worker: a member whose step does not.
FIND = 5  # From the worker: when did these sequences begin on this build?
FOUND = 6  # From the model process: the answer to the oldest such question.
STARTED_ELSEWHERE = 7  # From the worker: another build has begun a sequence of this id.
CALL = 8  # From a Python model's process: run another model.
DROP = 9  # From there too: that call is no longer wanted.
REPLY = 10  # From the worker: a call's outputs, or its error.

# A member's number has its worker's process id above so many bits.
MEMBER_NUMBER_BITS = 40

Message = tuple[Any, ...]

_LENGTH = struct.Struct("Q")


class Link(asyncio.Protocol):
    """For the event loop only. Both ends are ours, so pickle is safe."""

    def __init__(
        self,
        memory_fd: int,
        is_in_worker: bool,
        at_end_of_turn: Callable[[Callable[[], None]], None],
    ) -> None:
        try:
            self.tensors = SharedTensors(memory_fd, writes_first_half=is_in_worker)
        finally:
            os.close(memory_fd)
        self.is_lost = asyncio.Event()
        self._at_end_of_turn = at_end_of_turn
        self.transport: asyncio.Transport | None = None  # While it is connected.
        self._connecting: asyncio.Task[Any] | None = None
        self._unsent: list[Message] = []
        self._unread = bytearray()

    def connect(self, socket_fd: int) -> asyncio.Task[Any]:
        loop, end = asyncio.get_running_loop(), socket.socket(fileno=socket_fd)
        self._connecting = task = loop.create_task(
            loop.create_unix_connection(lambda: self, sock=end)
        )
        return task

    def hear(self, message: Message) -> None:
        raise NotImplementedError

    def send(self, message: Message) -> None:
        """Does nothing once the other process has gone."""
        if not self._unsent:
            self._at_end_of_turn(self._flush)
        self._unsent.append(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self._connecting = cast(asyncio.Transport, transport), None

    def connection_lost(self, error: Exception | None) -> None:
        self.transport = None
        self.is_lost.set()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            messages = pickle.loads(memoryview(unread)[_LENGTH.size : end])
            del unread[:end]
            for message in messages:
                try:
                    self.hear(message)
                except Exception:  # It would close the link, which only a restart makes anew.
                    log.exception("a message between a worker and a model process failed")

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if self.transport and not self.transport.is_closing():
            payload = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self.transport.write(_LENGTH.pack(len(payload)) + payload)
