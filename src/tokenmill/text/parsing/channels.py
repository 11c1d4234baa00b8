"""The parser's reading of a reply in harmony, whose messages say by their channel what they are."""

import re
from collections.abc import Callable

from tokenmill.text import harmony
from tokenmill.text.grammar.writing import Opening
from tokenmill.text.parsing.calls import Calls
from tokenmill.text.parsing.events import Piece, Text, Thinking
from tokenmill.text.parsing.formats.harmony import HEADER_STARTS, Harmony, read_header
from tokenmill.text.parsing.scanner import MismatchError, Reading, Scanner

_ANALYSIS = re.compile(rf"{re.escape(harmony.CHANNEL)}\s*analysis")
_MARKER_START = "<|"


class ChannelReader:
    """Analysis is thinking. Any other message that is no call of an offered tool is text, as is one with no header."""

    def __init__(self, scanner: Scanner, emit: Callable[[Piece], None], calls: Calls | None) -> None:
        self.has_thought = False
        self.is_cut = False  # whether the reply ended within a header or a call, or went wrong within a call
        self._scanner, self._emit, self._calls = scanner, emit, calls
        self._written: set[type] = set()

    def read(self, opening: Opening) -> Reading[None]:
        if opening != "either":  # the prompt has written the first header
            yield from self._read_text(Thinking if opening == "thinking" else Text)
        while (yield from self._scanner.peek()):
            yield from self._read_message()
            if self._calls and self._calls.is_open:
                self.is_cut = True
                return

    def _read_message(self) -> Reading[None]:
        scanner = self._scanner
        scanner.start_record()
        if (yield from scanner.take_after_blanks(harmony.END, *harmony.REPLY_ENDS)) or not (yield from scanner.peek()):
            return
        if not (yield from scanner.sees(*HEADER_STARTS)):
            if scanner.ran_out:  # within what could only begin a header
                self.is_cut = True
                yield from scanner.until((), lambda text: None)
            else:
                scanner.rewind()
                yield from self._read_text(Text)
            return
        self.is_cut = False
        if self._calls is None or not (yield from self._read_call(self._calls)):
            if (header := (yield from read_header(scanner))) is None:
                self.is_cut = True
            else:
                yield from self._read_text(Thinking if _ANALYSIS.search(header) else Text)

    def _read_call(self, calls: Calls) -> Reading[bool]:
        """Unless a call begins, the message stays unread."""
        try:
            yield from Harmony().read(calls)
        except MismatchError:
            if not calls.is_open:
                self.is_cut, calls.is_named = calls.is_named and self._scanner.ran_out, False
                self._scanner.rewind()
                return False
        return True

    def _read_text(self, kind: type[Text] | type[Thinking]) -> Reading[None]:
        """Up to a marker, or the part of one with which the reply ends. A line break parts messages of one kind."""
        scanner, before = self._scanner, "\n" if kind in self._written else ""
        scanner.end_record()
        self.has_thought |= kind is Thinking

        def write(text: str) -> None:
            nonlocal before
            self._emit(kind(before + text))
            self._written.add(kind)
            before = ""

        while (yield from scanner.until((_MARKER_START,), write)):
            if (yield from scanner.sees(*harmony.MARKERS)):
                return
            if scanner.ran_out:
                yield from scanner.until((), lambda text: None)
            else:
                write((yield from scanner.take(_MARKER_START)))
