"""Calls functions in a child process, where an import that crashes or hangs costs only that child."""

import os
import pkgutil
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

from tokenmill import processes
from tokenmill.checks import one_line
from tokenmill.doctor.findings import notices
from tokenmill.errors import TokenmillError

SECONDS = 60  # for one call, which may be importing torch from a cold network disk


class Failure(Exception):
    """Its message is a sentence but for the subject, such as "raised OSError (...)."."""


class Refusal(Exception):
    """One of the engine's own errors, with the cause and the remedy."""


class Probe:
    """One child answers until a call fails, and the next call then starts another."""

    def __init__(self) -> None:
        self._child: tuple[processes.Process, Connection[Any, Any]] | None = None

    def call(self, function: str, *arguments: object, patience: int = 1) -> Any:
        """`function` is "module:name" within this room. A call that may use the network has more `patience`."""
        child, line = self._child = self._child or _start()
        seconds = patience * SECONDS
        try:
            line.send((f"{__package__}.{function}", arguments))
            answer = line.recv() if line.poll(seconds) else Failure(f"did not end within {seconds:g} s.")
        except (EOFError, OSError):
            answer = Failure(processes.how_it_ended(child))
        if isinstance(answer, Failure):
            self.close()  # it may hold a module that is half imported
        if isinstance(answer, Failure | Refusal):
            raise answer
        return answer

    def close(self) -> None:
        if self._child is not None:
            (child, line), self._child = self._child, None
            processes.end(child)
            line.close()


def _start() -> "tuple[processes.Process, Connection[Any, Any]]":
    ours, theirs = socket.socketpair()
    return processes.spawn(__name__, theirs), Connection(ours.detach())


def answer_calls() -> None:
    line: Connection[Any, Any] = Connection(processes.attach_to_parent().detach())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a package prints is no part of the report
    while True:
        function, arguments = line.recv()
        try:
            with notices(""):
                answer = pkgutil.resolve_name(function)(*arguments)
        except TokenmillError as error:
            answer = Refusal(str(error))
        except (Exception, SystemExit) as error:
            answer = Failure(f"raised {type(error).__name__} ({one_line(error)}).")
        line.send(answer)


if __name__ == "__main__":
    from tokenmill.doctor import probe  # under the name by which the parent knows its classes

    probe.answer_calls()
