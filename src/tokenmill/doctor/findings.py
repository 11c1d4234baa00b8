"""The lines of a report."""

import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from tokenmill.logs import logger, printable

PIP = f"{shlex.quote(sys.executable)} -m pip"  # a bare `pip` may belong to another environment


class Finding(NamedTuple):
    topic: str
    text: str  # of a problem: the cause, then the remedy
    level: Literal["ok", "note", "warning", "problem"] = "ok"  # a warning may be what the user intends

    def __str__(self) -> str:
        return (
            f"{self.level.upper() if self.level == 'problem' else self.level:8} {self.topic:9} {printable(self.text)}"
        )


def problem(topic: str, text: str) -> Finding:
    return Finding(topic, text, "problem")


@contextmanager
def notices(topic: str) -> Iterator[list[Finding]]:
    """Gathers what the engine's code logs meanwhile, in the place of printing it."""
    found: list[Finding] = []

    class Gatherer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            found.append(Finding(topic, record.getMessage(), "warning" if record.levelno > logging.INFO else "note"))

    handlers, propagates, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [Gatherer()], False
    logger.setLevel(logging.INFO)
    try:
        yield found
    finally:
        logger.handlers, logger.propagate = handlers, propagates
        logger.setLevel(level)
