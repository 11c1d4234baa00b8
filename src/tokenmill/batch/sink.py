"""A job's output: only ever appended to, by one run at a time, so that whatever ends a run leaves rows and a stub."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.batch import urls
from tokenmill.batch.source import STANDARD_STREAM, Source
from tokenmill.config.batch_options import BatchArgs
from tokenmill.errors import TokenmillError, ValidationError
from tokenmill.logs import logger

_STDOUT, _STDERR = 1, 2
_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Sink:
    """Opening it changes nothing that exists, so a job that cannot start has lost nothing."""

    def __init__(self, args: BatchArgs, source: Source) -> None:
        place = args.output_file
        self._url = place if urls.is_url(place) else None
        self._overwrite = args.overwrite
        if args.resume and args.overwrite and self._url is None:
            raise ValidationError("--resume keeps the output and --overwrite replaces it; drop one.")
        self.name = "on standard output" if place == STANDARD_STREAM else urls.shown(place)  # for messages
        try:
            self._path = urls.staging_path(place, args.output_tmp_dir) if self._url else Path(place).expanduser()
            self.name = repr(str(self._path)) if self._url else self.name
            self._descriptor = os.dup(_STDOUT) if place == STANDARD_STREAM else os.open(self._path, _APPENDING, 0o666)
        except (OSError, RuntimeError, UnicodeError) as error:
            cause, flag = getattr(error, "strerror", error), "--output-tmp-dir" if self._url else "-o"
            raise ValidationError(f"The output {self.name} cannot be opened ({cause}). Check {flag}.") from None
        status = os.fstat(self._descriptor)
        if is_standard := sys.stdout is not None and os.path.samestat(status, os.fstat(_STDOUT)):
            os.dup2(_STDERR, _STDOUT)  # what libraries print, here or in the engine, must not land among the rows
        self.is_file = stat.S_ISREG(status.st_mode) and not is_standard  # only then can it be resumed
        try:
            self._claim(status, args, source)
        except BaseException:
            self.close()
            raise

    def earlier_lines(self) -> Iterator[bytes]:
        with self._explaining(), self._path.open("rb") as file:
            yield from file

    def begin(self, num_bytes: int) -> None:
        """Keeps that many bytes of a file. The last row among them may lack only its line's end."""
        if not self.is_file:
            return
        with self._explaining():
            os.ftruncate(self._descriptor, num_bytes)
            if num_bytes:
                with self._path.open("rb") as file:
                    self.write(b"" if os.pread(file.fileno(), 1, num_bytes - 1) == b"\n" else b"\n")

    def write(self, lines: bytes) -> None:
        num_written = 0
        with self._explaining():
            try:
                while num_written < len(lines):
                    num_written += os.write(self._descriptor, memoryview(lines)[num_written:])
            except OSError:
                if self.is_file:
                    stub = num_written - lines.rfind(b"\n", 0, num_written) - 1
                    with suppress(OSError):  # --resume drops it too
                        os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - stub)
                raise

    def finish(self) -> None:
        if self.is_file:
            with self._explaining():
                os.fsync(self._descriptor)  # a network's disk may say only now that it is full
            if os.fstat(self._descriptor).st_nlink == 0:
                raise TokenmillError(f"The output {self.name} was deleted or replaced during the job. Run it again.")
        if self._url is not None:
            urls.upload(self._path, self._url, overwrite=self._overwrite)
            self._path.unlink()

    def close(self) -> None:
        with suppress(OSError):  # it repeats what a write or `finish` has raised
            os.close(self._descriptor)

    def _claim(self, status: os.stat_result, args: BatchArgs, source: Source) -> None:
        if stat.S_ISREG(status.st_mode) and source.origin is not None and os.path.samestat(status, source.origin):
            raise ValidationError(f"The output {self.name} is the input. Name another file in -o.")
        if args.resume and not self.is_file:
            raise ValidationError(f"The output {self.name} cannot be read back. Name a file in -o, or drop --resume.")
        if not self.is_file:
            return
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValidationError(f"Another run is writing to {self.name}. Let it end, or change -o.") from None
        except OSError as error:
            logger.warning("The output cannot be locked (%s), so start no second run on it.", error.strerror)
        if os.fstat(self._descriptor).st_size and not (args.resume or args.overwrite):
            raise ValidationError(
                f"The output {self.name} exists. Add --resume to go on, or --overwrite to replace it."
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the reader has had enough, which is no fault
            raise
        except OSError as error:
            remedy = "Its rows are safe. Make room or move it, and run again with --resume."
            raise TokenmillError(
                f"The output {self.name} cannot be written ({error.strerror}). "
                + (remedy if self.is_file else "Make room, or name a file in -o, which can be resumed.")
            ) from None
