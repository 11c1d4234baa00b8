"""The scheduler's end of the links to its ranks. When one dies or hangs it ends them all, and says which it was."""

import atexit
import itertools
import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from tokenmill import errors, link
from tokenmill.core.ranks import messages
from tokenmill.core.ranks.placement import Placement, Rank
from tokenmill.errors import EngineDeadError, TokenmillError
from tokenmill.logs import logger

# Waits are counted in ticks and not by the clock, which runs on while Ctrl-Z or a laptop's sleep holds every process.
TICK_SECONDS = 0.1
BLAME_SECONDS = 1.0  # how long a rank's failure in a collective waits for another's that would explain it

Mailbox: TypeAlias = "SimpleQueue[Any]"  # of the answers to one question
Asking: TypeAlias = Callable[[int], messages.Order | list[messages.Order]]  # from a question's number to its messages


@dataclass
class _Member:
    name: str
    rank: Rank
    inbox: link.Inbox[messages.Word] = field(default_factory=lambda: link.Inbox(messages.Word))
    silent_seconds: float = 0.0
    busy_at: str | None = None


class Crew:
    """Threads of its own do all the reading and writing, so a Ctrl-C in a caller never leaves half a message."""

    def __init__(self, placement: Placement, silence_seconds: float, timeout_seconds: float) -> None:
        self.size = len(placement.ranks)
        self.silence_seconds = silence_seconds  # without a pulse, after which a rank counts as frozen
        self._timeout_seconds = timeout_seconds  # for `ask_all`
        self._members = [_Member(f"Rank {at} ({rank.whereabouts})", rank) for at, rank in enumerate(placement.ranks)]
        self._end_processes, self._owner = placement.end, os.getpid()
        self._failure: TokenmillError | None = None
        self._unexplained: tuple[TokenmillError, float] | None = None  # with the time at which it counts
        self._ending = threading.RLock()
        self._numbers = itertools.count()
        self._mailboxes: WeakValueDictionary[int, Mailbox] = WeakValueDictionary()
        self._outbox: SimpleQueue[list[bytes] | None] = SimpleQueue()
        self._warnings: set[str] = set()
        atexit.register(self.close)  # it then runs before Ray's own handler, while the cluster can still be told
        for work in (self._write, self._watch):
            threading.Thread(target=work, name="tokenmill-crew", daemon=True).start()

    def tell(self, order: messages.Order) -> None:
        """Any thread may call it, and so may a finalizer."""
        self._outbox.put([link.frame(order)] * self.size)

    def ask(self, question: Asking) -> Mailbox:
        """`question` gets its number, and makes one message for all ranks or one for each."""
        self.check()
        number = next(self._numbers)
        mailbox = self._mailboxes[number] = SimpleQueue()
        if isinstance(asked := question(number), list):
            self._outbox.put([link.frame(each) for each in asked])
        else:
            self.tell(asked)
        return mailbox

    def ask_all(self, task: str, question: Asking) -> list[Any]:
        """Waits for an answer from every rank."""
        remedy = "if it needs longer, raise distributed_timeout_seconds"
        return self.answers(self.ask(question), self.size, task, self._timeout_seconds, remedy)

    def answers(self, mailbox: Mailbox, count: int, task: str, seconds: float, remedy: str) -> list[Any]:
        answers: list[Any] = []
        waited = 0.0
        while len(answers) < count:
            with suppress(Empty):
                answers.append(mailbox.get(timeout=TICK_SECONDS))
                continue
            if (waited := waited + TICK_SECONDS) > seconds:
                self._fail(EngineDeadError(f"{task} took more than {seconds:g} s. {self._laggards()}; {remedy}."))
            self.check()
        return answers

    def check(self) -> None:
        if self._failure is not None:
            with self._ending:  # whoever hears of it may start another engine, which needs the ranks' memory
                raise copy(self._failure)

    def close(self) -> None:
        if os.getpid() == self._owner:  # a fork has no say
            self._fail(EngineDeadError("The engine was shut down; start a new one."))

    def _fail(self, error: TokenmillError) -> None:
        with self._ending:
            if self._failure is None:
                self._failure = error
                atexit.unregister(self.close)
                self._outbox.put(None)
                for member in self._members:
                    with suppress(OSError):
                        member.rank.connection.shutdown(socket.SHUT_RDWR)
                self._end_processes()

    def _laggards(self) -> str:
        """Those who wait for a rank that hangs look no different from it, except for what they are doing."""
        members, quiet = self._members, 4 * messages.PULSE_SECONDS
        frozen = [f"{each.name} is frozen" for each in members if each.silent_seconds > quiet]
        busy = [f"{each.name} hangs at {each.busy_at}" for each in members if each.busy_at]
        return ", ".join(frozen or busy) or "No one rank is seen to hang (on GPUs, NCCL_DEBUG=INFO may say more)"

    def _write(self) -> None:
        while (frames := self._outbox.get()) is not None:
            for member, frame in zip(self._members, frames, strict=True):
                with suppress(OSError):  # a death is the watcher's to report
                    member.rank.connection.sendall(frame)

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for member in self._members:
                selector.register(member.rank.connection, selectors.EVENT_READ, member)
            try:
                while self._failure is None:
                    self._listen(selector)
            except TokenmillError as error:
                self._fail(error)
            except Exception as error:
                self._fail(
                    EngineDeadError(f"A rank's message could not be read ({error}); install one version on all.")
                )
        for member in self._members:
            member.rank.connection.close()

    def _listen(self, selector: selectors.BaseSelector) -> None:
        began = time.monotonic()
        ready = selector.select(messages.PULSE_SECONDS)
        passed = min(time.monotonic() - began, messages.PULSE_SECONDS)
        for member in self._members:
            member.silent_seconds += passed
        for key, _ in ready:
            if not self._read(key.data):
                selector.unregister(key.fileobj)
        if self._unexplained is not None and time.monotonic() > self._unexplained[1]:
            raise self._unexplained[0]
        if frozen := [each.name for each in self._members if each.silent_seconds > self.silence_seconds]:
            raise EngineDeadError(
                f"{frozen[0]} is frozen or cut off: it has shown no sign of life for {self.silence_seconds:g} s; "
                "check its machine."
            )

    def _read(self, member: _Member) -> bool:
        """Returns whether more may come."""
        data = b""
        with suppress(OSError):
            data = member.rank.connection.recv(link.READ_BYTES)
        if not data and self._failure is None:
            raise EngineDeadError(f"{member.name} {member.rank.how_it_ended()}")
        member.silent_seconds = 0.0
        member.inbox.feed(data)
        for word in member.inbox:
            if isinstance(word, messages.Answer):
                if (mailbox := self._mailboxes.get(word.number)) is not None:
                    mailbox.put(word)
            elif isinstance(word, messages.Pulse):
                member.busy_at = word.busy_at
            elif isinstance(word, messages.Logged):
                self._log(member, word)
            else:
                error = errors.named(word.failure.kind)(f"{member.name}: {word.failure.message}")
                if not word.in_collective:
                    raise error
                self._unexplained = self._unexplained or (error, time.monotonic() + BLAME_SECONDS)
                return False
        return bool(data)

    def _log(self, member: _Member, line: messages.Logged) -> None:
        """The first rank speaks for all, and the others only to warn of something new."""
        is_first = member is self._members[0]
        if line.level >= logging.WARNING and line.text not in self._warnings:
            self._warnings.add(line.text)
            logger.log(line.level, "%s", line.text if is_first else f"{member.name}: {line.text}")
        elif line.level < logging.WARNING and is_first:
            logger.log(line.level, "%s", line.text)
