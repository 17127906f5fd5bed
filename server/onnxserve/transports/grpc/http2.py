"""One HTTP/2 connection, on libnghttp2. No other module imports `ngh2`, which is young.

It hands each stream's headers and bytes to a `Stream`, and knows nothing of gRPC.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import ngh2

from onnxserve.config.settings import Settings
from onnxserve.flow.permit import FREE_BYTES, Permit
from onnxserve.transports.grpc.calls import MAX_CALLS_PER_CONNECTION
from onnxserve.transports.listener import (
    FULL_READ_BYTES,
    FULL_READS_PER_TURN,
    ListenedConnection,
    Listener,
)

log = logging.getLogger(__name__)

Fields: TypeAlias = Sequence[tuple[bytes, bytes]]

# What a stream may send ahead of what has been read.
STREAM_WINDOW_BYTES = 2**20
# The streams' own windows are the bound, so that one which is not read holds up no other.
_CONNECTION_WINDOW_BYTES = 2**31 - 1
_FRAME_BYTES = 256 * 1024
# A burst, and then a rate for each second. Honest clients with deadlines pass the usual 33.
_RESET_LIMIT = (100_000, 20_000)
# A field counts as this much more than its text (RFC 9113, 6.5.2).
_FIELD_OVERHEAD_BYTES = 32
_SMALLEST_FRAME_BYTES = 16 * 1024
_WRITE_BYTES = 256 * 1024
# Past these, a connection lets the others have their turn.
_WRITES_PER_TURN = 16
_READ_TURN_S = 0.005
# A byte of compressed headers can stand for 4 KiB, so a read is taken apart a slice at a time.
_SLICE_BYTES = 16 * 1024
# How long a client has to hear that the connection is ending, and then to close it.
_NOTICE_S = 1.0
_LINGER_S = 0.5
# Old age is no reason to hurry a client that is busy, or whose answer waits behind an upload.
_OLD_AGE_NOTICE_S = 20.0
_NEVER = float("inf")
_BEHIND_SMALL_REPLIES = ngh2.Priority(urgency=4, incremental=True)


class Stream(Protocol):
    """If one of these raises, `fail` is called."""

    def on_data(self, data: bytes, is_last: bool) -> None:
        """It must call `Connection.consume` for these bytes, now or later."""

    def on_close(self) -> None: ...

    def check_time(self, now: float) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Streams(Protocol):
    """What all the connections of a server share."""

    settings: Settings
    listener: Listener
    at_end_of_turn: Callable[[Callable[[], None]], None]

    def new_permit(self) -> Permit: ...

    def open(self, connection: "Connection", stream_id: int, fields: Fields) -> Stream | None:
        """None if it has answered the stream already."""

    def end_of_read(self) -> None: ...


class Connection(ListenedConnection):
    def __init__(self, server: Streams) -> None:
        self.backlog = server.new_permit()  # For the replies that have yet to leave.
        self._server = server
        self._settings = settings = server.settings
        self._streams: dict[int, Stream] = {}
        self._answered: dict[int, float] = {}  # Streams that are still open, and since when.
        self._waiting_to_send: dict[int, asyncio.Future[None]] = {}
        self._is_flush_due = self._is_write_blocked = self._is_closed = False
        self._has_greeted = self._is_leaving = False
        self._full_reads = 0
        self._unread = b""  # What its last turn left.
        self._busy_at = now = time.monotonic()
        # Connections that were opened together should not all be reopened together.
        self._leave_at = now + (settings.max_connection_age_s * random.uniform(0.9, 1) or _NEVER)
        self._goaway_at = self._abort_at = self._blocked_at = _NEVER
        # Past the operator's limit a call is refused. Past this one, the connection is closed.
        most_header_bytes = 4 * settings.max_header_bytes + 64 * 1024
        configuration = ngh2.Configuration(
            auto_window_update=False,
            stream_reset_rate_limit=_RESET_LIMIT,
            max_send_header_block_length=2 * most_header_bytes,  # A caller's id is sent back.
            max_inbound_header_list_size=most_header_bytes,
            max_inbound_header_count=most_header_bytes // _FIELD_OVERHEAD_BYTES,
            max_continuations=8 + most_header_bytes // _SMALLEST_FRAME_BYTES,
        )
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, configuration)

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        connections = self._server.listener.connections
        connections.add(self)
        if len(connections) > self._settings.max_connections:
            # It stays just long enough for a health probe.
            self.is_over_limit, self._abort_at = True, time.monotonic() + 2 * _NOTICE_S
        self._h2.initiate_connection(
            {
                ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_CALLS_PER_CONNECTION,
                ngh2.Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
                ngh2.Setting.MAX_FRAME_SIZE: _FRAME_BYTES,
                ngh2.Setting.NO_RFC7540_PRIORITIES: 1,
            }
        )
        self._h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.listener.connections.discard(self)
        self._drop_streams()

    def data_received(self, data: bytes) -> None:
        self._full_reads += len(data) >= FULL_READ_BYTES
        self._read(self._unread + data)
        has_had_its_turn = self._unread or self._full_reads >= FULL_READS_PER_TURN
        if has_had_its_turn and not self._transport.is_closing():
            self._full_reads = 0
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def pause_writing(self) -> None:
        self._is_write_blocked, self._blocked_at = True, time.monotonic()

    def resume_writing(self) -> None:
        self._is_write_blocked, self._blocked_at = False, _NEVER
        self._flush_soon()

    # Called by the listener.

    def shutdown(self, notice_s: float = _NOTICE_S) -> None:
        """GOAWAY comes twice, a round trip apart, so that no call on its way is lost."""
        due = time.monotonic() + notice_s
        if not self._is_leaving:
            self._is_leaving, self._goaway_at = True, due
            self._try(self._h2.send_shutdown_notice)
            self._try(self._h2.ping)
        elif self._goaway_at != _NEVER:
            self._goaway_at = min(self._goaway_at, due)

    def close_if_overdue(self, now: float) -> None:
        settings = self._settings
        if self._streams or self._answered:
            self._busy_at = now
        idle_s = now - self._busy_at
        if now >= self._abort_at or (not self._has_greeted and idle_s > settings.receive_timeout_s):
            self._abort()
        elif now - self._blocked_at > settings.idle_timeout_s:
            self._abort()  # It reads nothing, and frames for it would pile up.
        elif now >= self._goaway_at:
            self._go_away()
        elif self._is_leaving and idle_s > 2 * _NOTICE_S + settings.idle_timeout_s:
            self._abort()  # It has stopped in the middle of some headers.
        elif idle_s > settings.idle_timeout_s:
            self.shutdown()
        elif now >= self._leave_at:
            self.shutdown(_OLD_AGE_NOTICE_S)
        for stream in list(self._streams.values()):
            stream.check_time(now)
        for stream_id, answered_at in list(self._answered.items()):
            if now - answered_at > settings.idle_timeout_s:
                self.reset(stream_id)
            elif self._has_answer_left(stream_id):
                # What the caller is still sending is of no use.
                self.reset(stream_id, ngh2.ErrorCode.NO_ERROR)

    # Called by streams.

    def peer(self) -> str:
        return str((self._transport.get_extra_info("peername") or [""])[0])

    def consume(self, stream_id: int, size_bytes: int) -> None:
        """Lets the caller send that much more."""
        if not size_bytes:
            return
        try:
            self._h2.acknowledge_received_data(size_bytes, stream_id)
        except ngh2.NGH2Error:  # The stream or its connection has just closed.
            return
        self._flush_if_needed()

    def widen(self, stream_id: int, size_bytes: int) -> None:
        """Lets a large message come without waiting for a round trip at each window."""
        self._try(lambda: self._h2.set_local_window_size(size_bytes, stream_id=stream_id))

    def send(
        self,
        stream_id: int,
        headers: Fields | None,
        pieces: Sequence[bytes],
        trailers: Fields | None,
    ) -> None:
        """With `trailers`, even none, the stream is over, and its `Stream` hears no more."""
        if self._is_closed:
            return
        h2 = self._h2
        try:
            if headers:
                h2.send_response(stream_id, headers, end_stream=trailers == ())
            for piece in pieces:
                h2.send_data(stream_id, piece)
                if len(piece) > FREE_BYTES:
                    h2.set_stream_priority(stream_id, _BEHIND_SMALL_REPLIES)
                    self.backlog.hold(h2.queued_body_size())
            if trailers:
                h2.send_trailers(stream_id, trailers)
        except ngh2.NGH2Error:  # The stream or its connection has just closed.
            return
        if trailers is not None:
            self._streams.pop(stream_id, None)
            self._answered[stream_id] = time.monotonic()
        if not self._is_flush_due:
            self._flush_soon()

    def has_room(self, stream_id: int) -> bool:
        return self._unsent_bytes(stream_id) < _WRITE_BYTES

    def room_to_send(self, stream_id: int) -> asyncio.Future[None] | None:
        """None if there is room already."""
        if self.has_room(stream_id):
            return None
        self._waiting_to_send[stream_id] = room = asyncio.get_running_loop().create_future()
        return room

    def reset(self, stream_id: int, code: int = ngh2.ErrorCode.CANCEL) -> None:
        self._try(self._h2.reset_stream, stream_id, code)
        self._close_stream(stream_id)

    def _read(self, data: bytes) -> None:
        self._unread, view, until = b"", memoryview(data), time.monotonic() + _READ_TURN_S
        while view and not self._is_closed:
            try:
                self._h2.receive_data(view[:_SLICE_BYTES])
            except ngh2.ConnectionStateError:  # It is ending, and has yet to say so.
                pass
            except ngh2.NGH2Error:  # It is not HTTP/2, or it is a flood.
                self._abort()
                return
            if events := self._h2.events():
                self._dispatch(events)
            if (view := view[_SLICE_BYTES:]) and time.monotonic() > until:
                self._unread = bytes(view)
                break
        self._server.end_of_read()
        self._flush_if_needed()

    def _dispatch(self, events: Sequence[Any]) -> None:
        streams = self._streams
        for event in events:
            kind, stream = type(event), None
            try:
                if kind is ngh2.DataReceived:
                    if stream := streams.get(event.stream_id):
                        stream.on_data(event.data, event.end_stream)
                    else:
                        self.consume(event.stream_id, len(event.data))
                elif kind is ngh2.RequestReceived:
                    if stream := self._server.open(self, event.stream_id, event.headers):
                        streams[event.stream_id] = stream
                        if event.end_stream:
                            stream.on_data(b"", True)
                elif kind is ngh2.StreamClosed:
                    self._close_stream(event.stream_id)
                elif kind is ngh2.TrailersReceived and (stream := streams.get(event.stream_id)):
                    stream.on_data(b"", True)
                elif kind is ngh2.SettingsReceived:
                    self._has_greeted = True
                elif kind is ngh2.PingAcknowledged and self._goaway_at != _NEVER:
                    self._go_away()
                elif kind is ngh2.ConnectionClosed:
                    self._close()
            except Exception as error:
                if stream:
                    stream.fail(error)
                else:
                    log.exception("a gRPC connection failed")
                    self._abort()
                    return

    def _close_stream(self, stream_id: int) -> None:
        self._busy_at = self._answered.pop(stream_id, self._busy_at)
        if stream := self._streams.pop(stream_id, None):
            stream.on_close()

    def _try(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except ngh2.NGH2Error:  # The stream or its connection has just closed.
            return
        if not self._is_flush_due:
            self._flush_soon()

    def _unsent_bytes(self, stream_id: int) -> int:
        return 0 if self._is_closed else self._h2.queued_body_size(stream_id)

    def _has_answer_left(self, stream_id: int) -> bool:
        """Trailers too wait for an open window, and a reset would take their place."""
        if self._is_write_blocked or self._is_flush_due or self._unsent_bytes(stream_id):
            return False
        try:
            windows = self._h2.remote_window_size, self._h2.stream_remote_window_size(stream_id)
        except ngh2.NGH2Error:  # The stream or its connection has just closed.
            return True
        return min(windows) > 0

    def _flush_if_needed(self) -> None:
        """Most reads leave nothing to write, no unsent bytes to count again, and no end to note."""
        if self._is_flush_due or self._is_closed:
            return
        try:
            is_needed = self._h2.want_write or not self._h2.want_read
        except ngh2.NGH2Error:  # It is ending.
            is_needed = True
        if is_needed or self.backlog.held_bytes or self._waiting_to_send:
            self._flush_soon()

    def _flush_soon(self) -> None:
        """All the replies of one turn of the loop leave in one write."""
        if not self._is_flush_due:
            self._is_flush_due = True
            self._server.at_end_of_turn(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._is_closed or self._transport.is_closing():
            return
        h2 = self._h2
        for _ in range(_WRITES_PER_TURN):
            if self._is_write_blocked or not (data := h2.data_to_send(_WRITE_BYTES)):
                break
            self._transport.write(data)
            if len(data) < _WRITE_BYTES:
                break
        else:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)
        self.backlog.hold(h2.queued_body_size())
        for stream_id, room in list(self._waiting_to_send.items()):
            if room.done():
                del self._waiting_to_send[stream_id]
            elif h2.queued_body_size(stream_id) < _WRITE_BYTES:
                self._waiting_to_send.pop(stream_id).set_result(None)
        self._dispatch(h2.events())

    def _read_on(self) -> None:
        if self._unread:
            self._read(self._unread)
            asyncio.get_running_loop().call_soon(self._read_on)
        elif not self._transport.is_closing():
            self._transport.resume_reading()

    def _go_away(self) -> None:
        self._goaway_at = _NEVER
        self._try(self._h2.send_goaway)

    def _close(self) -> None:
        """Closing with bytes unread would reset the connection, and lose the last replies."""
        with contextlib.suppress(ngh2.NGH2Error):
            self._transport.write(self._h2.data_to_send())
        self._drop_streams()
        if self._transport.can_write_eof():
            self._transport.write_eof()
        else:
            self._transport.close()
        is_sent = not self._transport.get_write_buffer_size()
        self._abort_at = time.monotonic() + (
            _LINGER_S if is_sent else self._settings.idle_timeout_s
        )

    def _abort(self) -> None:
        self._drop_streams()
        self._transport.abort()

    def _drop_streams(self) -> None:
        self._is_closed = True
        self._answered.clear()
        self.backlog.release()
        for stream_id in list(self._streams):
            self._close_stream(stream_id)
