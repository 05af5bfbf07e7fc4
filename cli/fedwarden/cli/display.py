"""Logs, as plain lines or as JSON."""

import contextlib
import json
import logging
import sys
from datetime import UTC, datetime
from enum import StrEnum


class Format(StrEnum):
    AUTO = "auto"
    PLAIN = "plain"
    JSON = "json"


class _Plain(logging.Formatter):
    """One line a record, with control characters escaped: some text comes from other parties."""

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        if record.levelno == logging.CRITICAL:  # The command's own last words.
            return "error: " + "\n".join(map(printable, record.getMessage().split("\n")))
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(record.getMessage())}"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps(
            {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        )


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar replaces the stream to print above itself.
        with contextlib.suppress(OSError):  # A closed terminal must not end a run.
            print(self.format(record), file=sys.stderr, flush=True)


def use(style: Format) -> None:
    handler, log = _Handler(), logging.getLogger("fedwarden")
    handler.setFormatter(_Json() if style is Format.JSON else _Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
