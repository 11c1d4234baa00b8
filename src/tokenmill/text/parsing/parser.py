"""The one parser of whole and streamed replies: first the thinking, then text and calls."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

from tokenmill.text.grammar.writing import Opening
from tokenmill.text.parsing.calls import Calls, LastCallError
from tokenmill.text.parsing.channels import ChannelReader
from tokenmill.text.parsing.events import Arguments, Piece, Text, Thinking
from tokenmill.text.parsing.format import CallFormat
from tokenmill.text.parsing.scanner import BLANKS, MismatchError, Reading, Scanner
from tokenmill.text.parsing.tool import Tool
from tokenmill.text.thinking import Channels, ThinkingFormat

_LINE_BREAKS = re.compile(r"[\r\n]*")


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may hold."""

    format: CallFormat
    tools: Mapping[str, Tool]  # by name
    parallel: bool = True  # otherwise the reply is dropped from the end of its first call
    only_at_start: bool = False  # an answer that begins as text stays text


class ReplyParser:
    """Blanks around the thinking and before a call belong to the format, and are dropped."""

    def __init__(
        self, thinking: ThinkingFormat | None, calling: Calling | None, *, opening: Opening = "either"
    ) -> None:
        # These three are known after `finish`.
        self.has_thought = False
        self.is_cut = False  # whether the reply ended, or went wrong, within a call
        self.num_calls = 0  # whole ones
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._blanks: list[str] = []  # held until it is known what follows them
        self._reading = self._read(thinking, opening, calling)

    def feed(self, text: str) -> list[Piece]:
        self._scanner.add(text)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces if len(pieces) < 2 else joined(pieces)

    def finish(self, text: str = "") -> list[Piece]:
        self._scanner.has_ended = True
        return self.feed(text)

    def _read(self, thinking: ThinkingFormat | None, opening: Opening, calling: Calling | None) -> Reading[None]:
        calls = None
        if calling:
            calls = Calls(self._scanner, self._emit, calling.tools, calling.format.new_id, parallel=calling.parallel)
        with contextlib.suppress(LastCallError):
            if isinstance(thinking, Channels):
                yield from self._read_channels(opening, calls)
            else:
                if thinking and opening != "answer":
                    yield from self._read_thinking(thinking, opening == "thinking")
                if calling and calls:
                    yield from self._read_answer(calling, calls)
                else:
                    yield from self._scanner.until((), lambda text: self._emit(Text(text)))
        self.num_calls = calls.count if calls else 0
        yield from self._scanner.until((), lambda text: None)

    def _read_channels(self, opening: Opening, calls: Calls | None) -> Reading[None]:
        reader = ChannelReader(self._scanner, self._emit, calls)
        try:
            yield from reader.read(opening)
        finally:
            self.has_thought, self.is_cut = reader.has_thought, reader.is_cut

    def _read_thinking(self, tags: ThinkingFormat, is_thinking: bool) -> Reading[None]:
        scanner = self._scanner
        scanner.start_record()
        if not (yield from scanner.take_after_blanks(tags.start)) and not is_thinking:
            return scanner.rewind()
        scanner.end_record()
        self.has_thought = True
        yield from scanner.blanks()
        yield from scanner.until(tags.ends, lambda text: self._add(Thinking, text))
        self._blanks.clear()
        yield from scanner.take(tags.end)
        yield from scanner.run(_LINE_BREAKS)  # but no spaces, with which a constraint may have the answer begin

    def _read_answer(self, calling: Calling, calls: Calls) -> Reading[None]:
        scanner, form, at_start = self._scanner, calling.format, True
        triggers = () if calling.only_at_start else form.triggers
        has_text = False

        def add_text(text: str) -> None:
            nonlocal has_text
            text = text.lstrip(BLANKS) if calls.count and not has_text else text
            has_text = self._add(Text, text) or has_text

        while True:
            if at_start:
                add_text((yield from scanner.blanks()))
            is_opened = at_start and (yield from scanner.sees(*form.triggers, *form.openers))
            if not is_opened and not (yield from scanner.until(triggers, add_text)):
                break
            scanner.start_record()
            try:
                yield from form.read(calls)
                scanner.end_record()
                at_start = True
            except MismatchError:
                self.is_cut = calls.is_open or (scanner.ran_out and (calls.is_named or calls.count > 0))
                if calls.is_open:
                    return
                add_text(scanner.end_record())
                at_start = calls.is_named = False
        if self._blanks and not calls.count:
            self._emit(Text("".join(self._blanks)))

    def _add(self, kind: type[Text] | type[Thinking], text: str) -> bool:
        """Returns whether there was more than blanks."""
        if body := text.rstrip(BLANKS):
            self._emit(kind("".join(self._blanks) + body))
        if len(body) < len(text):
            self._blanks.append(text[len(body) :])
        return bool(body)

    def _emit(self, piece: Piece) -> None:
        self._blanks.clear()
        self._pieces.append(piece)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """With each run of thinking, text or arguments as one piece."""
    runs: list[Piece] = []
    for _, run in itertools.groupby(pieces, type):
        first, *rest = run
        if isinstance(first, Thinking | Text | Arguments):
            runs.append(replace(first, text="".join(cast(Text, each).text for each in (first, *rest))))
        else:
            runs += [first, *rest]
    return runs
