"""Writes to standard output or error without ever making the caller wait for whoever reads it."""

import os
import select
import threading
from collections.abc import Callable

_MAX_WAITING_BYTES = 4 * 2**20
_FLUSH_LIMIT_S = 1.0


class LineWriter:
    """For any thread. Lines that find no room to wait, or cannot be written, are dropped."""

    def __init__(self, fd: int, report_loss: Callable[[int], None] = lambda _: None) -> None:
        """`report_loss` is told how many lines were dropped, once writing works again."""
        self.dropped_lines = 0
        self._fd = fd
        self._report_loss = report_loss
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._unwritten_bytes = 0  # Of what waits, and of what is being written.
        self._is_mid_line = False
        self._thread: threading.Thread | None = None

    @property
    def is_started(self) -> bool:
        return self._thread is not None

    def write(self, lines: bytes) -> None:
        """Whole lines, each with its line end."""
        with self._changed:
            if self._unwritten_bytes > _MAX_WAITING_BYTES:
                self.dropped_lines += lines.count(b"\n")
                return
            self._waiting.append(lines)
            self._unwritten_bytes += len(lines)
            self._changed.notify_all()

    def start(self) -> None:
        with self._changed:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="lines", daemon=True)
                self._thread.start()

    def flush(self) -> None:
        """Blocks until all is written, but not for long."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_bytes, _FLUSH_LIMIT_S)

    def _run(self) -> None:
        reported_lines = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                batch, self._waiting = b"".join(self._waiting), []
            lost_lines = self._write_out(batch)
            with self._changed:
                self.dropped_lines += lost_lines
                self._unwritten_bytes -= len(batch)
                self._changed.notify_all()
                unreported_lines = self.dropped_lines - reported_lines
            if unreported_lines and not lost_lines:
                self._report_loss(unreported_lines)
                reported_lines += unreported_lines

    def _write_out(self, batch: bytes) -> int:
        """Gives the number of lines that were lost."""
        # A line that a full disk cut short must not spoil the next one too.
        text, written = b"\n" + batch if self._is_mid_line else batch, 0
        while written < len(text):
            try:
                written += os.write(self._fd, memoryview(text)[written:])
                self._is_mid_line = not text.endswith(b"\n", 0, written)
            except BlockingIOError:  # Whoever shares the stream has made it so.
                select.select([], [self._fd], [])
            except OSError:
                return text.count(b"\n", max(written, len(text) - len(batch)))
        return 0
