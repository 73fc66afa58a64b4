"""Paceline's own log, on stderr."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from huggingface_hub.utils.tqdm import disable_progress_bars

_context = ContextVar[dict[str, str]]("log_context")
_LEVELS = dict.fromkeys(("paceline", "paceline_workers", "paceline_kernels"), logging.INFO)


@contextmanager
def log_context(**fields: str) -> Iterator[None]:
    """Adds fields to each line logged in this block, or in a task or thread that it starts."""
    token = _context.set(_context.get({}) | fields)
    try:
        yield
    finally:
        _context.reset(token)


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={value}" for name, value in _context.get({}).items())
        return " ".join([super().formatMessage(record), *fields])


class _Json(logging.Formatter):
    def __init__(self, process: dict[str, str]) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        """A call may add fields with `extra={"fields": ...}`."""
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            **self._process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _context.get({}) | getattr(record, "fields", {}))


def configure_logging(log_format: str = "text", **process: str) -> None:
    """`process` says who is logging, which in text is said by the prefix that Ray adds."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if log_format == "json" else _Text())
    for package, level in (_LEVELS | {"opentelemetry": logging.WARNING}).items():
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    if log_format == "json" or not sys.stderr.isatty():
        disable_progress_bars()
