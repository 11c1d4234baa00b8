"""An HTTP request's time in the engine, which ends when its reply is sent or its client leaves."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.types import Receive

from tokenmill.api.intake import Request
from tokenmill.api.reply import Reply
from tokenmill.api.stream import Stream
from tokenmill.errors import EngineNotReadyError
from tokenmill.server.errors import ApiError
from tokenmill.server.service import Service


@contextmanager
def submitted(
    service: Service, requests: Sequence[Request], receive: Receive, *, incremental: bool
) -> Iterator[Stream]:
    async def abort_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        service.engine.abort(stream)

    stream = service.submit(requests, incremental=incremental)
    watcher = asyncio.create_task(abort_on_disconnect())
    service.num_generating += 1
    try:
        yield stream
    finally:
        service.num_generating -= 1
        watcher.cancel()
        service.engine.abort(stream)


async def finish(stream: Stream) -> None:
    """Waits for every reply, or for the first that fails."""
    async for replies in stream:
        for reply in replies:
            check_sound(reply)


def check_sound(reply: Reply) -> None:
    if reply.failed:
        raise ApiError(
            500,
            reply.error
            or "The logits held NaN, or every token was banned. "
            "Loosen bad_words, allowed_token_ids or the constraint, or serve with --dtype bfloat16 or float32.",
        )


def abort_error(service: Service) -> ApiError:
    """For an API that has no word for an aborted reply. Only /sleep aborts one whose client is still there."""
    try:
        service.engine.upkeep.check_ready()
    except EngineNotReadyError:
        return ApiError(503, "The engine fell asleep before the reply was ready. Send it again after /wake_up.")
    return ApiError(499, "The client left before the reply was ready.", kind="Client Closed Request")
