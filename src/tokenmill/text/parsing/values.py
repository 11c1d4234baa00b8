"""Reads a value in JSON, or as a Python literal, and writes it as JSON while it arrives.

What has been written is always the start of valid JSON. Python's dialect takes JSON too.
"""

import json
import re
import string
from collections.abc import Iterator

from tokenmill.text.parsing.scanner import MismatchError, Reading, Scanner, Sink

MAX_NESTING = 128

_WORD = re.compile(r"[\w.+-]*")
JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_QUOTES = ('"""', "'''", '"', "'")
_PYTHON_ESCAPES = {"'": "'", "\n": "", "a": "\a", "v": "\v"}
_HEX_DIGITS_OF_ESCAPE = {"x": 2, "u": 4, "U": 8}
_UNESCAPED = re.compile(r"""[^"'\\\x00-\x1f]*""")


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Values:
    def __init__(self, scanner: Scanner, write: Sink, *, python: bool = False) -> None:
        self._scanner = scanner
        self._write = write
        self._python = python
        self._quotes = _PYTHON_QUOTES if python else ('"',)

    def value(self, depth: int = 0) -> Reading[None]:
        if depth > MAX_NESTING:
            raise MismatchError
        yield from self._scanner.blanks()
        first = yield from self._scanner.peek()
        if first in self._quotes:
            yield from self._string()
        elif first == "{":
            self._write((yield from self._scanner.character()))
            yield from self.members(depth)
            self._write("}")
        elif first == "[" or (first == "(" and self._python):
            yield from self._scanner.character()
            self._write("[")
            yield from self._items("]" if first == "[" else ")", depth, keyed=False)
            self._write("]")
        else:
            self._write((yield from self._word()))

    def members(self, depth: int = 0) -> Reading[None]:
        """The rest of an object whose brace was read. Its closing brace is read, and not written."""
        return self._items("}", depth, keyed=True)

    def _items(self, closer: str, depth: int, *, keyed: bool) -> Reading[None]:
        scanner = self._scanner
        for separator in separators():
            if (self._python or not separator) and (yield from scanner.take_after_blanks(closer)):
                return
            self._write(separator)
            if keyed:
                yield from self._key()
            yield from self.value(depth + 1)
            if (yield from scanner.expect_after_blanks(",", closer)) == closer:
                return

    def _key(self) -> Reading[None]:
        yield from self._scanner.blanks()
        if self._python and (yield from self._scanner.peek()) not in self._quotes:
            self._write(f'"{(yield from self._word())}"')
        else:
            yield from self._string()
        yield from self._scanner.expect_after_blanks(":")
        self._write(": ")

    def _word(self) -> Reading[str]:
        word = yield from self._scanner.run(_WORD)
        if JSON_WORD.fullmatch(word):
            return word
        if not self._python:
            raise MismatchError
        try:
            is_integer = word.lstrip("+-").replace("_", "").isdecimal()
            return PYTHON_WORDS.get(word) or json.dumps(int(word) if is_integer else float(word), allow_nan=False)
        except ValueError:
            raise MismatchError from None

    def _string(self) -> Reading[None]:
        """A raw line break is taken as itself. Models often write one, and it can mean nothing else."""
        scanner, write = self._scanner, self._write
        quote = yield from scanner.expect(*self._quotes)
        write('"')
        while True:
            yield from scanner.stream(_UNESCAPED, write)
            if (yield from scanner.take(quote)):
                break
            character = yield from scanner.character()
            write((yield from self._escape()) if character == "\\" else escaped(character))
        write('"')

    def _escape(self) -> Reading[str]:
        letter = yield from self._scanner.character()
        if letter in '"\\/bfnrt':
            return f"\\{letter}"
        if letter != "u" and not self._python:
            raise MismatchError
        if letter in _HEX_DIGITS_OF_ESCAPE:
            digits = ""
            while len(digits) < _HEX_DIGITS_OF_ESCAPE[letter]:
                digits += yield from self._scanner.expect(*string.hexdigits)
            if int(digits, 16) > 0x10FFFF:
                raise MismatchError
            return f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
        if letter in string.octdigits:
            for _ in range(2):
                letter += yield from self._scanner.take(*string.octdigits)
            return escaped(chr(int(letter, 8)))
        return escaped(_PYTHON_ESCAPES.get(letter, f"\\{letter}"))


def separators() -> Iterator[str]:
    """What goes before each item of a JSON array or object."""
    yield ""
    while True:
        yield ", "


def whole_value(scanner: Scanner, *, python: bool = False) -> Reading[str]:
    pieces: list[str] = []
    yield from Values(scanner, pieces.append, python=python).value()
    return "".join(pieces)
