"""Reads a response as it arrives: when each chunk came, how many tokens it had, or why it failed."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill.checks import one_line

_MAX_CAUSE_CHARACTERS = 300
_MAX_KEPT_BYTES = 2**24  # of a response that is read whole
_FAILED_FINISHES = ("abort", "error")


@dataclass(frozen=True)
class Outcome:
    """Times are seconds on one clock. A failed request has an error, and its other fields mean nothing."""

    sent_at: float
    chunk_times: Sequence[float] = ()  # of the chunks that hold output
    input_tokens: int = 0
    output_tokens: int = 0
    has_usage: bool = True  # else the counts are estimates
    error: str = ""


class _Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # older versions of vLLM put an error's fields at the top


_decode_event = msgspec.json.Decoder(_Event).decode


class WholeResponse:
    def __init__(self) -> None:
        self.status = 0
        self.body = bytearray()

    def begin(self, status: int) -> None:
        self.status = status

    def feed(self, data: bytes, now: float) -> bool:
        if has_room := len(self.body) < _MAX_KEPT_BYTES:
            self.body += data
        return has_room

    def refusal(self) -> str:
        return "" if self.status == 200 else f"HTTP {self.status}: {_error_message(self.body)}".removesuffix(": ")


class StreamedResponse(WholeResponse):
    """Server-sent events, each on one line, as every OpenAI server writes them."""

    def __init__(self, sent_at: float) -> None:
        super().__init__()
        self._sent_at = sent_at
        self._chunk_times = array("d")
        self._unfinished_line = b""
        self._usage = _Usage()
        self._has_finished = self._is_done = False
        self._error = ""

    def feed(self, data: bytes, now: float) -> bool:
        if self.status != 200:
            return super().feed(data, now)
        if not self._chunk_times:  # kept in case it is no stream
            super().feed(data, now)
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        has_events = False
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:], now)
                has_events = True
            elif line.startswith(b"error:"):  # llama.cpp
                self._fail(f"Error in the stream: {_error_message(line[6:])}")
        return has_events

    def outcome(self, estimated_input_tokens: int, exchange_error: str = "") -> Outcome:
        if self._chunk_times and not exchange_error:
            self.feed(b"\n", self._chunk_times[-1])  # the last line may lack its own
        if error := self._cause_of_failure(exchange_error):
            return Outcome(self._sent_at, error=error)
        input_tokens, output_tokens = self._usage.prompt_tokens, self._usage.completion_tokens
        return Outcome(
            self._sent_at,
            self._chunk_times,
            input_tokens or estimated_input_tokens,
            len(self._chunk_times) if output_tokens is None else output_tokens,
            has_usage=output_tokens is not None,
        )

    def _read_event(self, payload: bytes, now: float) -> None:
        try:
            event = _decode_event(payload)
        except (ValueError, msgspec.DecodeError, RecursionError):
            if payload.strip() == b"[DONE]":
                self._is_done = True
            elif payload.strip():
                self._fail(f"An event is not a chunk of OpenAI's API: {_error_message(payload)}")
            return
        if event.error or (event.message and not event.choices):
            return self._fail(f"Error in the stream: {_error_message(payload)}")
        if event.usage:
            self._usage = event.usage
        if event.choices:
            choice = event.choices[0]
            if choice.finish_reason in _FAILED_FINISHES:
                self._fail(f"The server ended the request with finish_reason {choice.finish_reason!r}")
            self._has_finished |= bool(choice.finish_reason)
            # Empty text counts: it may be part of a character, or come from a server that has no tokenizer.
            if self._chunk_times or not _only_opens_a_chat(choice):
                self._chunk_times.append(now)

    def _fail(self, cause: str) -> None:
        self._error = self._error or cause

    def _cause_of_failure(self, exchange_error: str) -> str:
        if self.status not in (0, 200):
            return self.refusal()
        if self._error:
            return self._error
        if exchange_error and not self._is_done:
            return exchange_error
        if not self._chunk_times:
            return f"The response holds no streamed output: {_error_message(self.body)}".removesuffix(": ")
        return "" if self._is_done or self._has_finished else "The stream ended with no finish_reason and no [DONE]"


def _only_opens_a_chat(choice: _Choice) -> bool:
    """Some servers announce the role before they have read the prompt, which is no first token."""
    delta = choice.delta
    if delta is None or choice.finish_reason or not delta.role:
        return False
    return not (delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls)


def _error_message(body: bytes | bytearray) -> str:
    message: object = body.decode(errors="replace")
    try:
        message = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    else:
        for key in ("error", "message", "detail"):
            message = (message.get(key) or message) if isinstance(message, dict) else message
    return one_line(message)[:_MAX_CAUSE_CHARACTERS].rstrip(".")
