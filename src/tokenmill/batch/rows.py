"""The lines of a batch file, read in bounded memory."""

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from itertools import count
from typing import BinaryIO, NamedTuple

from tokenmill.server.limits import MAX_BODY_BYTES_WITH_IMAGES

MAX_ROW_CHARACTERS = MAX_BODY_BYTES_WITH_IMAGES + 2**20  # the route holds the body to its own limit
UNDECODABLE = "\udcff"  # stands for bytes that are not text, so that they spoil only their row; no text decodes to it
_MARKING = "tokenmill.mark"
codecs.register_error(_MARKING, lambda error: (UNDECODABLE, error.end))


class Row(NamedTuple):
    line: int  # from 1, and counting blank lines, as an editor does
    text: str | None  # None if it is too long
    digest: str  # of its text and its place among the rows: a change of encoding or blank lines leaves it alone


def read_rows(file: BinaryIO) -> Iterator[Row]:
    """From the start of the file, which it leaves open."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    with open(file.fileno(), encoding=encoding, errors=_MARKING, closefd=False) as lines:
        lines.seek(0)
        places = count()
        for line in count(1):
            if not (text := lines.readline(MAX_ROW_CHARACTERS + 1)):
                return
            is_too_long = _is_cut_short(text)
            if is_too_long:
                _skip_line(lines)
            if (text := text.strip().removeprefix("\ufeff")) or is_too_long:  # `cat` leaves a mark inside the file
                digest = hashlib.blake2b(f"{next(places)} {text}".encode(errors="surrogatepass"), digest_size=8)
                yield Row(line, None if is_too_long else text, digest.hexdigest())


def _is_cut_short(text: str) -> bool:
    return len(text) > MAX_ROW_CHARACTERS and not text.endswith("\n")


def _skip_line(lines: io.TextIOBase) -> None:
    while (piece := lines.readline(2**20)) and not piece.endswith("\n"):
        pass
