"""A turn's events as content blocks, whole or streamed."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw

from tokenmill.outputs import RequestOutput
from tokenmill.server.errors import ErrorInfo
from tokenmill.server.events import Event, Finish, Part, fold
from tokenmill.server.generation import Writer, named_frame
from tokenmill.server.protocol.messages import reply
from tokenmill.server.protocol.messages.signature import sign
from tokenmill.server.service import Service
from tokenmill.server.submission import abort_error
from tokenmill.server.turn import AdmittedTurn
from tokenmill.text.parsing.events import Arguments, CallBegun, Text, Thinking


class MessageWriter(Writer):
    ending = b""

    def __init__(self, service: Service, turn: AdmittedTurn, *, omits_thinking: bool) -> None:
        self._service = service
        self._turn = turn
        self._model = service.model_name_of(turn.request)
        self._shows_cache = service.args.enable_prompt_tokens_details
        self._omits_thinking = omits_thinking
        self._omitted: list[str] = []  # of the open block
        self._has_begun = False
        self._open: reply.Block | None = None
        self._index = 0  # of the open block, or else of the next

    def whole(self, outputs: Sequence[RequestOutput]) -> reply.MessageReply:
        (output,) = outputs
        parts, finish = fold(self._turn.events(output, output.outputs[0]))
        blocks, usage = list(map(self._block, parts)), self._usage(output, finish)
        return reply.MessageReply(self._turn.request.id, self._model, blocks, usage, *self._stop(finish))

    def events(self, prompt_index: int, delta: RequestOutput) -> Iterator[reply.StreamEvent]:
        # Not in first_events: clients take the cached count from here, and it is known only now.
        if not self._has_begun:
            self._has_begun = True
            yield reply.MessageStart(reply.MessageReply(self._turn.request.id, self._model, [], self._usage(delta)))
        for choice in delta.outputs:
            for event in self._turn.events(delta, choice):
                yield from self._translated(event, delta)

    def error_events(self, error: ErrorInfo) -> list[reply.MessagesError]:
        return [reply.MessagesError.of(error)]

    def frame(self, event: Any) -> bytes:
        return named_frame(event.__struct_config__.tag, event)

    def _block(self, part: Part) -> reply.Block:
        if isinstance(part, Text):
            return reply.TextBlock(part.text)
        if isinstance(part, Thinking):
            shown, omitted = ("", part.text) if self._omits_thinking else (part.text, "")
            return reply.ThinkingBlock(shown, sign(omitted))
        return reply.ToolUseBlock(part.id, part.name, Raw(part.arguments) if part.is_whole else {})

    def _translated(self, event: Event, output: RequestOutput) -> Iterator[reply.StreamEvent]:
        if isinstance(event, Text):
            yield from self._enter(reply.TextBlock(""))
            yield reply.BlockDelta(self._index, reply.TextDelta(event.text))
        elif isinstance(event, Thinking):
            yield from self._enter(reply.ThinkingBlock("", ""))
            if self._omits_thinking:
                self._omitted.append(event.text)
            else:
                yield reply.BlockDelta(self._index, reply.ThinkingDelta(event.text))
        elif isinstance(event, CallBegun):
            yield from self._enter(reply.ToolUseBlock(event.id, event.name, {}))
        elif isinstance(event, Arguments):
            yield reply.BlockDelta(self._index, reply.InputJsonDelta(event.text))
        else:
            yield from self._close()
            if isinstance(event, Finish):
                yield reply.MessageDelta(reply.StopDelta(*self._stop(event)), self._usage(output, event))
                yield reply.MessageStop()

    def _enter(self, empty: reply.Block) -> Iterator[reply.StreamEvent]:
        if empty != self._open:
            yield from self._close()
            self._open = empty
            yield reply.BlockStart(self._index, empty)

    def _close(self) -> Iterator[reply.StreamEvent]:
        if isinstance(self._open, reply.ThinkingBlock):
            yield reply.BlockDelta(self._index, reply.SignatureDelta(sign("".join(self._omitted))))
            self._omitted.clear()
        if self._open is not None:
            yield reply.BlockStop(self._index)
            self._open = None
            self._index += 1

    def _usage(self, output: RequestOutput, finish: Finish | None = None) -> reply.MessageUsage:
        cached = output.num_cached_tokens if self._shows_cache else 0
        written, thought = (finish.num_output_tokens, finish.num_thinking_tokens) if finish else (0, 0)
        return reply.MessageUsage(len(output.prompt_token_ids) - cached, cached, written, reply.ThinkingUsage(thought))

    def _stop(self, finish: Finish) -> tuple[reply.StopReason, str | None]:
        if finish.reason == "abort":
            raise abort_error(self._service)
        if finish.reason == "tool_calls":
            return "tool_use", None
        if finish.reason != "stop":
            return "max_tokens", None
        return ("stop_sequence", finish.stop_reason) if isinstance(finish.stop_reason, str) else ("end_turn", None)
