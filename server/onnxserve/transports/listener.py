"""Accepts connections on a socket that the supervisor owns, times them out, and drains them."""

import asyncio
import contextlib
import errno
import logging
import socket
import ssl
import time
from collections.abc import Callable
from email.utils import formatdate

from onnxserve.config.settings import Settings
from onnxserve.control.messages import TlsFiles
from onnxserve.control.open_files import possible_connections, spare_connections
from onnxserve.control.tls import server_context

log = logging.getLogger(__name__)

# The loop reads on for as long as its buffer fills. Several large bodies would so hold it for long,
# unless each connection pauses after a few such reads.
FULL_READ_BYTES = 250_000
FULL_READS_PER_TURN = 4
_SWEEP_INTERVAL_S = 0.1
_BACKLOG = 2048
_WARNING_INTERVAL_S = 60.0
_LAST_HANDSHAKE_S = 2.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class ListenedConnection(asyncio.Protocol):
    """It is in its listener's `connections` from when it is made until it is lost."""

    is_over_limit = False  # It may then be cut off to make room for a newer one.

    def close_if_overdue(self, now: float) -> None:
        raise NotImplementedError

    def shutdown(self) -> None:
        """Closes once the work in flight is done. It may be told more than once."""
        raise NotImplementedError


class Listener:
    """It accepts by itself, since a loop's server can neither renew its certificate, count the
    connections that are in their handshake, nor say that it has run out of files."""

    def __init__(self, settings: Settings, protocol_name: str) -> None:
        """`protocol_name` is the one that TLS negotiates."""
        self.connections: set[ListenedConnection] = set()
        self.keeps_alive = True  # Otherwise each HTTP reply sends its client elsewhere.
        self.date = b""  # As HTTP writes it.
        self._max_connections = settings.max_connections
        self._max_sockets = settings.max_connections + spare_connections()
        self._protocol_name = protocol_name
        self._loop = asyncio.get_running_loop()
        self._tls: ssl.SSLContext | None = None
        self._adopting: set[asyncio.Task[None]] = set()
        # Those in their handshake or over the limit, oldest first.
        self._expendable: dict[socket.socket, None] = {}
        self._warned_at: dict[str, float] = {}

    def use_tls(self, tls: TlsFiles) -> None:
        """For new connections. Raises UnusableTls."""
        context = server_context(tls)
        context.set_alpn_protocols([self._protocol_name])
        self._tls = context

    async def start(self, bound: socket.socket, connect: Callable[[], ListenedConnection]) -> None:
        self._socket, self._connect = bound, connect
        bound.setblocking(False)
        self._sweep()
        self._listen()

    async def drain(self) -> None:
        """Stops accepting, and returns when every connection has closed."""
        # Closing the socket would reset the connections that the kernel has queued.
        for _ in range(_BACKLOG):
            if not self._accept():
                break
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        # A handshake may still end and add a connection, but a silent one must not hold us up.
        give_up_at = time.monotonic() + _LAST_HANDSHAKE_S
        while True:
            for connection in list(self.connections):
                connection.shutdown()
            await asyncio.sleep(_SWEEP_INTERVAL_S / 2)
            if not self.connections and (not self._adopting or time.monotonic() > give_up_at):
                return

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> bool:
        """Only one, so that the other workers get their share. False if none was waiting."""
        try:
            accepted, _ = self._socket.accept()
        except OSError as error:
            if error.errno in _SHORTAGES:
                self._warn(f"cannot accept a connection: {error.strerror}")
                self._cut_off_oldest()
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_later(_SWEEP_INTERVAL_S, self._listen)
            return error.errno == errno.ECONNABORTED
        if (count := len(self.connections) + len(self._adopting)) >= self._max_connections:
            is_lowered = self._max_connections == possible_connections()
            limit = "the limit on open files" if is_lowered else "--max-connections"
            self._warn(
                f"{self._max_connections} connections are open, the most that {limit} allows"
            )
            if count >= self._max_sockets:
                self._cut_off_oldest()
        self._expendable[accepted] = None
        adopting = self._loop.create_task(self._adopt(accepted))
        self._adopting.add(adopting)
        adopting.add_done_callback(self._adopting.discard)
        return True

    async def _adopt(self, accepted: socket.socket) -> None:
        connection = self._connect()
        try:
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
            if connection.is_over_limit:
                return
        except OSError:  # A failed handshake is the caller's news.
            accepted.close()
        self._expendable.pop(accepted, None)

    def _cut_off_oldest(self) -> None:
        """The newest may be a health probe, and an old one has had its chance."""
        while self._expendable:
            del self._expendable[oldest := next(iter(self._expendable))]
            with contextlib.suppress(OSError):  # It has closed already.
                oldest.shutdown(socket.SHUT_RDWR)
                return

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(message, float("-inf")) >= _WARNING_INTERVAL_S:
            self._warned_at[message] = now
            log.warning("port %d: %s", self._socket.getsockname()[1], message)

    def _sweep(self) -> None:
        """One timer for all connections costs less than one for each request."""
        self._loop.call_later(_SWEEP_INTERVAL_S, self._sweep)
        now, self.date = time.monotonic(), formatdate(usegmt=True).encode()
        self._expendable = {each: None for each in self._expendable if each.fileno() >= 0}
        for connection in list(self.connections):
            connection.close_if_overdue(now)
