"""Log set-up, the same in the supervisor and in workers: text on a terminal, else JSON lines.

An event's own facts go in `extra={"fields": {...}}`.
"""

import json
import logging
import sys
from datetime import UTC, datetime

from onnxserve.core.errors import printable

# ONNX Runtime Server's names for the levels.
LEVELS = {
    "verbose": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%H:%M:%S"), record.levelname, record.getMessage()]
        fields = getattr(record, "fields", {})
        words += [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
        lines = [" ".join(words)]
        if record.exc_info:  # Indented, so that no line of it can pass for an event.
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        text = json.dumps(event, ensure_ascii=False)
        return text if text.isprintable() else json.dumps(event)


def configure_logging(level: str, log_format: str = "auto") -> None:
    is_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_TextFormatter() if is_text else _JsonFormatter())
    # Libraries speak only of trouble, even when we are verbose.
    logging.basicConfig(level=max(LEVELS[level], logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("onnxserve").setLevel(LEVELS[level])
    logging.getLogger("onnxserve.access").setLevel(logging.INFO)  # It has a switch of its own.
