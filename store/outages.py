"""Keeps the log short while Redis is away."""

import logging
import math

from redis import exceptions

_AWAY = (exceptions.ConnectionError, exceptions.TimeoutError)
_REMIND_SECONDS = 30


class OutageFilter(logging.Filter):
    """Every request and each of the queue's loops reports an outage, with a traceback. This leaves one line of it."""

    def __init__(self) -> None:
        super().__init__()
        self._told_at = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        is_from_queue = record.name.startswith("docket.") and str(record.msg).startswith("Redis ")
        if record.levelno >= logging.CRITICAL or not (_is_outage(error) if error else is_from_queue):
            return True
        if 0 <= record.created - self._told_at < _REMIND_SECONDS:
            return False
        self._told_at = record.created
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        record.msg, record.args = "Redis is away: %s", (error or "the connection is lost",)
        record.levelno, record.levelname, record.exc_info = logging.WARNING, "WARNING", None
        return True


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_outage, error.exceptions))
    return isinstance(error, _AWAY)
