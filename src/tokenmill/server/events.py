"""One choice's outputs as a stream of events, and a whole reply as those events folded."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias, cast

from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.plan import FinishReason
from tokenmill.text.grammar.writing import Opening
from tokenmill.text.parsing.events import Arguments, CallBegun, CallEnded, Piece, Text, Thinking
from tokenmill.text.parsing.parser import Calling, ReplyParser, joined
from tokenmill.text.thinking import Channels, ThinkingFormat
from tokenmill.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Finish:
    """A choice's last event. "tool_calls" says that there are calls, and that every one is whole."""

    reason: FinishReason | Literal["tool_calls"]
    stop_reason: int | str | None  # the stop string or token that matched
    num_prompt_tokens: int
    num_cached_tokens: int  # among the prompt's
    num_output_tokens: int
    num_thinking_tokens: int  # among the output's, tags included


Event: TypeAlias = Piece | Finish


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: str = ""
    is_whole: bool = False  # otherwise its arguments do not parse


Part: TypeAlias = Thinking | Text | Call


@dataclass(frozen=True)
class ReplyShape:
    """What a request lets its reply hold."""

    thinking: ThinkingFormat | None
    opening: Opening
    shows_thinking: bool
    calling: Calling | None
    must_call: bool

    @property
    def is_plain(self) -> bool:
        """Whether the reply can only be text, as it comes."""
        may_think = self.thinking is not None and self.opening != "answer"
        return not (may_think or self.calling or isinstance(self.thinking, Channels))


class ChoiceReader:
    def __init__(self, shape: ReplyShape, tokenizer: Tokenizer) -> None:
        self._shape = shape
        self._tokenizer = tokenizer
        self._parser = ReplyParser(shape.thinking, shape.calling, opening=shape.opening)
        self._token_ids: list[int] = []

    def read(self, output: RequestOutput, choice: CompletionOutput) -> list[Event]:
        """Takes each delta once, or the whole output."""
        self._token_ids += choice.token_ids
        reason = choice.finish_reason
        events: list[Event] = [*(self._parser.feed if reason is None else self._parser.finish)(choice.text)]
        if not self._shape.shows_thinking:
            events = [each for each in events if not isinstance(each, Thinking)]
        if reason is not None:
            counts = len(output.prompt_token_ids), output.num_cached_tokens, len(self._token_ids)
            events.append(Finish(self._reason(reason), choice.stop_reason, *counts, self._count_thinking()))
        return events

    def _reason(self, reason: FinishReason) -> FinishReason | Literal["tool_calls"]:
        parser = self._parser
        if reason != "stop":
            return reason
        if parser.is_cut or (self._shape.must_call and not parser.num_calls):
            return "length"
        return "tool_calls" if parser.num_calls else "stop"

    def _count_thinking(self) -> int:
        if self._shape.thinking is None or not self._parser.has_thought:
            return 0
        tokens = list(map(self._tokenizer.token_bytes, self._token_ids))
        ends = list(accumulate(map(len, tokens)))
        spans = self._shape.thinking.spans(b"".join(tokens), is_open=self._shape.opening == "thinking")
        return sum(bisect_left(ends, end) + 1 - bisect_right(ends, start) for start, end in spans)


def fold(events: list[Event]) -> tuple[list[Part], Finish]:
    """All of one choice's events, as its parts in their order."""
    *pieces, finish = events
    assert isinstance(finish, Finish)
    parts: list[Part] = []
    for piece in joined(cast(list[Piece], pieces)):
        if isinstance(piece, CallBegun):
            parts.append(call := Call(piece.id, piece.name))
        elif isinstance(piece, Arguments):
            call.arguments = piece.text
        elif isinstance(piece, CallEnded):
            call.is_whole = True
        else:
            parts.append(piece)
    return parts, finish
