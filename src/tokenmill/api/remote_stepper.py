"""Steps for a caller of `LLMEngine`, where the replicas go on by themselves: a step is a wait for the next report."""

import asyncio
from collections.abc import Iterable

from tokenmill.api.intake import Request
from tokenmill.api.observer import Observer
from tokenmill.api.remote import RemoteEngine
from tokenmill.api.reply import Reply
from tokenmill.api.stepping import StepOutput, is_incremental, take_outputs
from tokenmill.api.stream import Stream
from tokenmill.errors import EngineDeadError
from tokenmill.plan import Load


class RemoteStepper(Observer):
    """It runs on the engine's event loop."""

    def __init__(self, engine: RemoteEngine) -> None:
        self._engine = engine
        self.streams: dict[str, Stream] = {}  # by request id, until the last output is taken
        self._reported = asyncio.Event()

    async def add(self, request: Request) -> None:
        await self._engine.upkeep.wait()  # for an order whose call was interrupted
        self.streams[request.id] = self._engine.submit([request], incremental=is_incremental(request))

    async def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if (stream := self.streams.pop(request_id, None)) is not None:
                self._engine.abort(stream)

    async def step(self) -> list[StepOutput]:
        try:
            replies = self._take_news()
            if self.streams and not replies:
                await self._next_report()
                replies = self._take_news()
        except BaseException:
            await self.abort(list(self.streams))
            raise
        for reply in replies:
            if reply.finished:
                del self.streams[reply.request.id]
        return take_outputs(replies)

    def stepped(self, load: Load) -> None:
        self._reported.set()

    def died(self, error: EngineDeadError) -> None:
        self._reported.set()

    def _take_news(self) -> list[Reply]:
        return [reply for stream in self.streams.values() for reply in stream.take_news()]

    async def _next_report(self) -> None:
        self._reported.clear()
        for replica in self._engine.replicas:
            replica.observers.append(self)
        try:
            await self._reported.wait()
        finally:
            for replica in self._engine.replicas:
                replica.observers.remove(self)
