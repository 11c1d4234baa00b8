"""Runs a checked request and sends its reply, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.api.intake import Request
from tokenmill.api.reply import Reply
from tokenmill.api.stream import Stream
from tokenmill.errors import EngineDeadError
from tokenmill.outputs import RequestOutput
from tokenmill.server.bodies import compute, encode
from tokenmill.server.errors import ApiError, ErrorInfo, ErrorResponse, describe
from tokenmill.server.service import Service
from tokenmill.server.submission import check_sound, finish, submitted

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second stops nginx from buffering
_FRAME = b"data: %b\n\n"
_BYTES_PER_SCORE = 64  # of a reply


class Writer(ABC):
    """Puts one HTTP request's outputs in its API's terms. Prompts are numbered in their order.

    A stream is `first_events`, `events` for each delta, `last_events` or else `error_events`, and `ending`.
    """

    ending = _FRAME % b"[DONE]"

    @abstractmethod
    def whole(self, outputs: Sequence[RequestOutput]) -> object: ...

    @abstractmethod
    def events(self, prompt_index: int, delta: RequestOutput) -> Iterable[object]: ...

    def first_events(self) -> Iterable[object]:
        """Sent at once, before the engine has answered."""
        return ()

    def last_events(self) -> Iterable[object]:
        return ()

    def error_events(self, error: ErrorInfo) -> Iterable[object]:
        return [ErrorResponse(error)]

    def frame(self, event: Any) -> bytes:
        return _FRAME % encode(event)


def named_frame(name: str, event: object) -> bytes:
    """For a `Writer.frame` whose clients read `event:` lines."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(event))


@dataclass(frozen=True)
class Generation:
    requests: Sequence[Request]
    writer: Writer
    streamed: bool


class GenerationResponse(Response):
    """The work starts only when the response is run, so none is left behind if middleware drops it."""

    def __init__(self, service: Service, generation: Generation) -> None:
        self.media_type = "text/event-stream" if generation.streamed else "application/json"
        self.status_code = 200
        self.init_headers(_STREAM_HEADERS if generation.streamed else None)
        self._service = service
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        with submitted(self._service, generation.requests, receive, incremental=generation.streamed) as stream:
            if generation.streamed:
                await self._send_events(stream, send)
            else:
                await Response(await self._whole(stream), media_type=self.media_type)(scope, receive, send)

    async def _whole(self, stream: Stream) -> bytes:
        await finish(stream)
        size = _BYTES_PER_SCORE * sum(map(_count_scores, stream.replies))
        size += sum(map(_count_generated, stream.replies))  # which may have to be parsed
        return await compute(
            size, lambda: encode(self._generation.writer.whole([each.take() for each in stream.replies]))
        )

    async def _send_events(self, stream: Stream, send: Send) -> None:
        writer, index_of = self._generation.writer, {reply: index for index, reply in enumerate(stream.replies)}
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if frames := b"".join(map(writer.frame, writer.first_events())):
            await send({"type": "http.response.body", "body": frames, "more_body": True})
        try:
            async for replies in stream:
                deltas, size = [], 0
                for reply in replies:
                    if reply.request.params.prompt_logprobs is not None and _count_beginning(reply):
                        await compute(_BYTES_PER_SCORE * _count_prompt_scores(reply, 1), reply.prepare_prompt_logprobs)
                        size += _BYTES_PER_SCORE * _count_prompt_scores(reply, _count_beginning(reply))
                    check_sound(reply)
                    deltas.append((index_of[reply], reply.take(delta=True)))
                frames = await compute(size, partial(_frames, writer, deltas)) if size else _frames(writer, deltas)
                await send({"type": "http.response.body", "body": frames, "more_body": True})
            last_events = writer.last_events()
        except (ApiError, EngineDeadError) as error:  # the status has gone out, so the error is a frame
            last_events = writer.error_events(describe(error))
        await send({"type": "http.response.body", "body": b"".join([*map(writer.frame, last_events), writer.ending])})


def _frames(writer: Writer, deltas: list[tuple[int, RequestOutput]]) -> bytes:
    return b"".join([writer.frame(event) for index, delta in deltas for event in writer.events(index, delta)])


def _count_generated(reply: Reply) -> int:
    return sum(len(choice.token_ids) for choice in reply.choices.values())


def _count_scores(reply: Reply) -> int:
    generated = 0 if reply.request.params.logprobs is None else _count_generated(reply)
    return generated + _count_prompt_scores(reply, len(reply.choices))


def _count_beginning(reply: Reply) -> int:
    """The choices whose next chunk is their first, which holds the prompt's scores."""
    return sum(choice.has_news and not choice.was_taken for choice in reply.choices.values())


def _count_prompt_scores(reply: Reply, num_choices: int) -> int:
    request = reply.request
    return 0 if request.params.prompt_logprobs is None else num_choices * len(request.jobs[0].prompt_token_ids)
