"""Log set-up, the same in the supervisor and in workers: text on a terminal, else JSON lines.

Logging never waits for the reader: lines are dropped and counted instead.

An event's own facts go in `extra={"fields": {...}}`.
"""

import json
import logging
import os
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import orjson

from onnxserve.core.errors import printable
from onnxserve.telemetry.line_writer import LineWriter

# ONNX Runtime Server's names for the levels.
LEVELS = {
    "verbose": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_STDOUT, _STDERR = 1, 2
_READ_BYTES = 2**16
_MAX_RELAYED_LINE_BYTES = 2**20
_RELAY_LIMIT_S = 1.0

log = logging.getLogger(__name__)
_access_log = logging.getLogger("onnxserve.access")

_output = LineWriter(_STDOUT)
_errors = LineWriter(
    _STDERR, lambda count: log.warning("%d log lines could not be written, and are lost", count)
)
_relays: set[threading.Thread] = set()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception as error:  # The arguments of a message do not fit it.
            text = self.format(logging.makeLogRecord(vars(record) | _about(error)))
        _errors.write(f"{text}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        _errors.flush()


def _about(error: Exception) -> dict[str, object]:
    return {"msg": f"a log message failed: {error!r}", "args": (), "fields": {}, "events": None}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        start = [self.formatTime(record, "%H:%M:%S"), record.levelname, record.getMessage()]
        lines = []
        for fields in _events(record):
            pairs = (
                f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in fields.items()
            )
            lines.append(" ".join([*start, *pairs]))
        if record.exc_info:  # Indented, so that no line of it can pass for an event.
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        start = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        end = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return "\n".join([_json_line({**start, **fields, **end}) for fields in _events(record)])


def _events(record: logging.LogRecord) -> Sequence[Mapping[str, object]]:
    return getattr(record, "events", None) or [getattr(record, "fields", {})]


def _json_line(event: Mapping[str, object]) -> str:
    try:
        text = orjson.dumps(event).decode()
    except TypeError:  # A file's name may hold half of a surrogate pair.
        return json.dumps(event)
    return text if text.isprintable() else json.dumps(event)


def log_requests(requests: Sequence[Mapping[str, object]]) -> None:
    """A line for each, from one record: a record costs as much as a whole small request."""
    _access_log.info("request", extra={"events": requests})


def chosen_format(log_format: str) -> str:
    """`text` or `json`. A child process must be told, since it does not see the terminal."""
    return log_format if log_format != "auto" else "text" if os.isatty(_STDERR) else "json"


def configure_logging(level: str, log_format: str = "auto") -> None:
    """Once in each process, before it opens a socket. Call `flush_logs` before `os._exit`."""
    _occupy_closed_streams()
    _errors.start()
    handler = _Handler()
    is_text = chosen_format(log_format) == "text"
    handler.setFormatter(_TextFormatter() if is_text else _JsonFormatter())
    # Libraries speak only of trouble, even when we are verbose.
    logging.basicConfig(level=max(LEVELS[level], logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    # These two speak of callers' files and mistakes.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    logging.getLogger("onnxserve").setLevel(LEVELS[level])
    _access_log.setLevel(logging.INFO)  # It has a switch of its own.


def drop_own_handlers(library: logging.Logger) -> None:
    """Where the log is ours, it has that library's lines too. An engine's program keeps them."""
    if any(isinstance(each, _Handler) for each in logging.root.handlers):
        library.handlers.clear()


def print_lines(lines: Sequence[str]) -> None:
    """To standard output, which may be full or closed as well."""
    _output.start()
    _output.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def dropped_log_lines() -> int:
    """Of this process, and of what it relays."""
    return _errors.dropped_lines + _output.dropped_lines


def flush_logs() -> None:
    """Blocks until what was logged and printed so far is written, but not for long."""
    _errors.flush()
    _output.flush()


def open_relay() -> int:
    """A pipe into this process's log, for a child's standard output and error. Close it after.

    Native code writes to those directly, and would stop at a reader that has stopped.
    """
    if not _errors.is_started:  # The log is another program's.
        return os.dup(_STDERR)
    ours, theirs = os.pipe()
    relay = threading.Thread(target=_relay, args=(ours,), name="relay", daemon=True)
    _relays.add(relay)
    relay.start()
    return theirs


def finish_relays() -> None:
    """Blocks briefly, for the last words of children that have ended."""
    deadline = time.monotonic() + _RELAY_LIMIT_S
    for relay in list(_relays):
        relay.join(max(deadline - time.monotonic(), 0))


def _relay(fd: int) -> None:
    """Passes on whole lines only, so that those of several processes do not mix."""
    unfinished = b""
    with open(fd, "rb", buffering=0) as pipe:
        while chunk := pipe.read(_READ_BYTES):
            if len(unfinished) > _MAX_RELAYED_LINE_BYTES:
                unfinished += b"\n"
            lines, end, unfinished = (unfinished + chunk).rpartition(b"\n")
            if end:
                _errors.write(lines + end)
    if unfinished:
        _errors.write(unfinished + b"\n")
    _relays.discard(threading.current_thread())


def _occupy_closed_streams() -> None:
    """Otherwise the next socket would get a stream's number, and the log with it."""
    # Read-only, so that lines for it count as dropped.
    while (fd := os.open(os.devnull, os.O_RDONLY)) <= _STDERR:
        pass
    os.close(fd)
