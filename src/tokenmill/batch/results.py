"""The rows of the output. Each one's id says what it answers, so the output is all that --resume needs."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenmill.batch.rows import Row
from tokenmill.batch.source import Source
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.server.bodies import encode
from tokenmill.server.errors import ErrorInfo

_ID_PREFIX = "batch_req_"
_OPENING = f'{{"id":"{_ID_PREFIX}'.encode()
_START_AGAIN = "start again with --overwrite in place of --resume"


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw  # null in an error row


class Failure(msgspec.Struct):
    code: str  # this and the message are where OpenAI has them
    message: str
    line: int
    error: ErrorInfo  # and this is where vLLM has it


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response
    error: Failure | None


class Line(NamedTuple):
    """A result, ready to be written."""

    data: bytes
    failure: str | None


@dataclass
class Kept:
    """What an earlier run has left."""

    num_rows: int = 0
    num_failed: int = 0
    num_bytes: int = 0


class Results:
    def __init__(self, model: str, source: Source) -> None:
        # Only the last part of its name, so that a job can move to a machine with other paths.
        model_name = Path(os.path.abspath(model)).name  # noqa: PTH100 (it must not follow links)
        self._model_digest = hashlib.blake2b(os.fsencode(model_name), digest_size=4).hexdigest()
        self._source = source

    def answered(self, row: Row, custom_id: str | None, body: bytes) -> Line:
        return self._line(row, custom_id, 200, body, None)

    def failed(self, row: Row, custom_id: str | None, error: ErrorInfo) -> Line:
        remedy = " Change the row's model, or list it in --served-model-name." if error.code == 404 else ""
        failure = Failure(error.type, f"Line {row.line}: {error.message}{remedy}", row.line, error)
        return self._line(row, custom_id, error.code, b"null", failure)

    def compare(self, lines: Iterable[bytes], rows: Iterator[Row], name: str) -> Kept:
        """Takes from `rows` those that the lines of an earlier output answer. `name` is that output's."""
        kept, was_other_input = Kept(), False
        for number, line in enumerate(lines, 1):
            if line.strip():
                if (result := _read(line, f"Line {number} of the output {name}")) is None:
                    break
                was_other_input = self._check(result, next(rows, None), name)
                kept.num_rows += 1
                kept.num_failed += result.error is not None
            kept.num_bytes += len(line)
        if was_other_input:
            logger.warning(
                "The input has changed since the last run, but only after the %d rows that are kept.", kept.num_rows
            )
        return kept

    def _line(self, row: Row, custom_id: str | None, status: int, body: bytes, failure: Failure | None) -> Line:
        result_id = f"{_ID_PREFIX}{self._model_digest}_{self._source.digest}_{row.digest}"
        response = Response(status, f"req_{uuid.uuid4().hex}", msgspec.Raw(body))
        data = encode(Result(result_id, custom_id, response, failure)) + b"\n"
        return Line(data, None if failure is None else failure.message)

    def _check(self, result: Result, row: Row | None, name: str) -> bool:
        """Also says whether the input was another when the result was written."""
        model_digest, input_digest, row_digest = result.id.removeprefix(_ID_PREFIX).split("_")
        if model_digest != self._model_digest:
            raise ValidationError(f"The output {name} is another model's. Name that model, or {_START_AGAIN}.")
        if row is None or row.digest != row_digest:
            change = "it has fewer rows" if row is None else f"line {row.line} is not the row that was answered"
            raise ValidationError(
                f"The input {self._source.name} has changed since {name} was written: {change}. "
                f"Restore it, or {_START_AGAIN}."
            )
        return input_digest != self._source.digest


def _read(line: bytes, place: str) -> Result | None:
    """None for a last line that was cut short. A power cut may also have left zeros in place of its end."""
    try:
        result = msgspec.json.decode(line, type=Result)
        if result.id.startswith(_ID_PREFIX) and result.id.removeprefix(_ID_PREFIX).count("_") == 2:
            return result
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)].rstrip(b"\0")):
            return None
    raise ValidationError(
        f"{place} is not a row that run-batch wrote. Check -o, delete the lines from there on, or {_START_AGAIN}."
    )
