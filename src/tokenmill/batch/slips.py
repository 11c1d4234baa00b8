"""Warns, before the model loads, of rows that will be answered but may not be what their author meant."""

import reprlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import msgspec

from tokenmill.batch.rows import Row
from tokenmill.logs import logger

_KEYS = frozenset({"custom_id", "method", "url", "body"})
_decode_row = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_id = msgspec.json.Decoder(str).decode


def warn_of_slips(rows: Iterable[Row]) -> None:
    """It may leave some rows unread."""
    try:
        _warn_of_repeats(_ids_and_lines(rows))
    except sqlite3.Error as error:
        logger.warning("Repeated custom_ids cannot be looked for (%s); make room in TMPDIR.", error)


def _ids_and_lines(rows: Iterable[Row]) -> Iterator[tuple[str, int]]:
    """On the way, it names the first row that has a key with no meaning."""
    has_warned = False
    for row in rows:
        with suppress(msgspec.DecodeError, KeyError, UnicodeError, RecursionError):  # it will be an error row
            fields = _decode_row(row.text or "")
            yield _decode_id(fields["custom_id"]), row.line
            if not has_warned and "body" in fields and (stray := [key for key in fields if key not in _KEYS]):
                has_warned = True
                logger.warning(
                    "Line %d has %s beside its body. Such keys have no effect, in any row; put settings within body.",
                    *(row.line, reprlib.repr(stray)),
                )


def _warn_of_repeats(ids_and_lines: Iterable[tuple[str, int]]) -> None:
    """The ids go to a database on disk, so that memory does not grow with them."""
    with closing(sqlite3.connect("")) as database:
        database.execute("create table ids (id text, line integer)")
        database.executemany("insert into ids values (?, ?)", ids_and_lines)
        repeats = "select min(line) as first, max(line) as last from ids group by id having count(*) > 1"
        number, first, last = database.execute(f"select count(*), min(first), last from ({repeats})").fetchone()
    if number:
        logger.warning(
            "Rows share a custom_id, such as lines %d and %d (%d ids in all). Each is answered; match them by order.",
            *(first, last, number),
        )
