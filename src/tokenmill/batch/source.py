"""A job's input. It is read twice: to be counted and compared before the model loads, and to be answered."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tokenmill.batch import urls
from tokenmill.batch.rows import Row, read_rows
from tokenmill.batch.slips import warn_of_slips
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

STANDARD_STREAM = "-"


class Source:
    def __init__(self, name: str, file: BinaryIO, origin: os.stat_result | None) -> None:
        self.name = name  # for messages
        self.origin = origin  # of the file or pipe that was named; None for a URL
        self.num_rows = 0
        self._file = file
        self._stamp = _stamp(file)
        self._hash = hashlib.blake2b(digest_size=4)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def survey(self) -> None:
        """Gives `num_rows` and `digest` their values."""
        rows = self._counted()
        warn_of_slips(rows)
        for _ in rows:
            pass

    def rows(self) -> Iterator[Row]:
        """Raises before it gives a row from a file that has been written to since it was opened."""
        try:
            for row in read_rows(self._file):
                self._check_unchanged()
                yield row
            self._check_unchanged()
        except OSError as error:
            raise _unreadable(self.name, error) from None

    def _counted(self) -> Iterator[Row]:
        for row in self.rows():
            self.num_rows += 1
            self._hash.update(row.digest.encode())
            yield row

    def _check_unchanged(self) -> None:
        if _stamp(self._file) != self._stamp:
            raise ValidationError(
                f"The input {self.name} changed while it was being read. Once it is complete, run again with --resume."
            )


@contextmanager
def open_source(place: str, scratch: str | None) -> Iterator[Source]:
    """What can be read only once, a pipe or a URL, is first copied to a file with no name in `scratch`."""
    name = "from standard input" if place == STANDARD_STREAM else urls.shown(place)
    if urls.is_url(place):
        with _copy(urls.download(place), name, scratch) as copy:
            yield Source(name, copy, None)
        return
    try:
        file = _open(place)
    except (OSError, RuntimeError, UnicodeError) as error:
        raise _unreadable(name, error) from None
    origin = os.fstat(file.fileno())
    is_file = place != STANDARD_STREAM and stat.S_ISREG(origin.st_mode)
    with file, file if is_file else _copy(iter(partial(file.read, 2**20), b""), name, scratch) as kept:
        yield Source(name, kept, origin)


def _open(place: str) -> BinaryIO:
    if place != STANDARD_STREAM:
        return Path(place).expanduser().open("rb", buffering=0)
    if os.isatty(0):
        logger.info("Reading requests from the terminal. Ctrl-D ends them.")
    return open(0, "rb", buffering=0, closefd=False)


def _copy(pieces: Iterable[bytes], name: str, scratch: str | None) -> BinaryIO:
    try:
        with tempfile.TemporaryFile(dir=scratch) as copy:
            for piece in pieces:
                copy.write(piece)
            copy.flush()
            return os.fdopen(os.dup(copy.fileno()), "rb", buffering=0)
    except OSError as error:
        raise ValidationError(
            f"The input {name} cannot be copied to a temporary file ({error.strerror}). "
            "Name a folder with room in --output-tmp-dir.",
            parameter="output_tmp_dir",
        ) from None


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _unreadable(name: str, error: Exception) -> ValidationError:
    cause = getattr(error, "strerror", error)
    return ValidationError(f"The input {name} cannot be read ({cause}). Check -i.", parameter="input_file")
