"""Runs a checked request to a model that pools, and sends its reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.api.intake import Request
from tokenmill.api.pooling.requests import result_of
from tokenmill.api.stream import Stream
from tokenmill.plan import Job, Update
from tokenmill.server.bodies import compute, encode
from tokenmill.server.service import Service
from tokenmill.server.submission import abort_error, finish, submitted

Results: TypeAlias = Sequence[tuple[Job, Update]]


@dataclass(frozen=True)
class PoolingCall:
    requests: Sequence[Request]
    write: Callable[[Results], object]  # the reply, from the requests' results in their order

    async def reply(self, service: Service, stream: Stream) -> bytes:
        """`stream` is that of its requests."""
        await finish(stream)
        results = [result_of(reply) for reply in stream.replies]
        if any(update.finish_reason == "abort" for _, update in results):
            raise abort_error(service)
        size = sum(len(update.pooled or b"") for _, update in results)
        return await compute(size, lambda: encode(self.write(results)))


class PoolingResponse(Response):
    """As with GenerationResponse, the work starts only when the response is run."""

    media_type = "application/json"

    def __init__(self, service: Service, call: PoolingCall) -> None:
        super().__init__()
        self._service = service
        self._call = call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with submitted(self._service, self._call.requests, receive, incremental=False) as stream:
            body = await self._call.reply(self._service, stream)
            await Response(body, media_type=self.media_type)(scope, receive, send)
