"""Logs, as one JSON object a line on standard error, with the ids of the request and the job."""

import contextlib
import json
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

_fields: ContextVar[dict[str, object]] = ContextVar("log_fields")
_ENCODER = json.JSONEncoder(default=str)
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields.get({}),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return _ENCODER.encode(line)


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    # No line shows these, and finding them is much of a line's cost.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.getLogger("meshplan").setLevel(level.upper())
    # DBOS adds a handler in its own format, unless it finds one.
    queue_log = logging.getLogger("dbos")
    queue_log.handlers, queue_log.propagate = [logging.NullHandler()], True
    queue_log.setLevel(logging.WARNING)


@contextlib.contextmanager
def context(**fields: object) -> Iterator[None]:
    """Puts these fields, and any that `note` adds, on each line that is logged inside."""
    before = _fields.set(fields)
    try:
        yield
    finally:
        _fields.reset(before)


def note(**fields: object) -> None:
    _fields.get({}).update(fields)
