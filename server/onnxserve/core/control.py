"""What the supervisor and a worker say to each other, and the channel that carries it."""

import asyncio
import enum
import pickle
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnxserve.core.model_config import ModelConfig
from onnxserve.core.settings import Settings

_LENGTH_PREFIX_BYTES = 4


@dataclass(frozen=True, slots=True)
class WantedVersion:
    name: str
    version: int
    path: Path
    config: ModelConfig


class State(enum.Enum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class VersionStatus:
    name: str
    version: int
    state: State
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Start:
    """Supervisor to worker, first and once."""

    settings: Settings
    http_socket_fd: int
    grpc_target: str
    cpu_budget: int


@dataclass(frozen=True, slots=True)
class Wanted:
    """Supervisor to worker: everything it should serve, so that a new worker needs no history."""

    versions: tuple[WantedVersion, ...]


@dataclass(frozen=True, slots=True)
class Drain:
    """Supervisor to worker: finish the work in flight, then exit."""


@dataclass(frozen=True, slots=True)
class Loaded:
    """Worker to supervisor: a version now serves. The rest is for the start-up banner."""

    name: str
    version: int
    signature_lines: tuple[str, ...]
    example_body: str | None  # A request that was seen to work, if a short one was found.


@dataclass(frozen=True, slots=True)
class Settled:
    """Worker to supervisor: every wanted version has loaded or failed, and both ports answer."""

    statuses: tuple[VersionStatus, ...]


@dataclass(frozen=True, slots=True)
class CannotStart:
    """Worker to supervisor, just before it exits."""

    reason: str


class Channel:
    """Messages over one end of a socket pair. Both ends are ours, so pickle is safe."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        """Does nothing once the other process has gone; `receive` reports that."""
        if not self._writer.is_closing():
            payload = pickle.dumps(message)
            self._writer.write(len(payload).to_bytes(_LENGTH_PREFIX_BYTES, "big") + payload)

    async def receive(self) -> object | None:
        """The next message, or None once the other process has gone."""
        try:
            prefix = await self._reader.readexactly(_LENGTH_PREFIX_BYTES)
            payload = await self._reader.readexactly(int.from_bytes(prefix, "big"))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        message: object = pickle.loads(payload)
        return message

    def close(self) -> None:
        self._writer.close()
