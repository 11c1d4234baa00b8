"""Rows in, many answered at once, and results out in the rows' order."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from copy import copy

from tokenmill.api.remote import ReplicaLostError
from tokenmill.batch.calls import Call
from tokenmill.batch.results import Line, Results
from tokenmill.batch.rows import Row
from tokenmill.batch.sink import Sink
from tokenmill.batch.summary import Summary
from tokenmill.batch.window import Window
from tokenmill.errors import TokenmillError
from tokenmill.logs import logger
from tokenmill.server.errors import ApiError, describe
from tokenmill.server.service import Service

_BYTES_PER_WRITE = 4 * 2**20


class Pipeline:
    def __init__(self, service: Service, results: Results, sink: Sink, summary: Summary) -> None:
        self._service = service
        self._results = results
        self._sink = sink
        self._summary = summary
        self._window = Window(service)
        self._unwritten: deque[asyncio.Task[Line]] = deque()
        self._has_news = asyncio.Event()

    async def run(self, rows: Iterable[Row]) -> None:
        """If the engine dies or the input fails, the rows before the first that has no result are written first."""
        feeder = asyncio.create_task(self._feed(rows))
        feeder.add_done_callback(lambda _: self._has_news.set())
        try:
            while self._unwritten or not feeder.done():
                if self._unwritten:
                    await self._write_next()
                else:
                    self._has_news.clear()
                    await self._has_news.wait()
            feeder.result()
        finally:
            for task in (feeder, *self._unwritten):
                task.cancel()
            await asyncio.gather(feeder, *self._unwritten, return_exceptions=True)

    async def _feed(self, rows: Iterable[Row]) -> None:
        for row in rows:
            await self._window.room()
            self._window.enter(len(row.text or ""))
            self._unwritten.append(asyncio.create_task(self._answer(row)))
            self._has_news.set()

    async def _answer(self, row: Row) -> Line:
        """Only the row's own faults make an error row, since --resume keeps those. The engine's end is raised."""
        call, size = Call(self._service, row), len(row.text or "")
        try:
            try:
                run = await call.prepare()
            finally:
                self._window.prepared(size)
            while True:
                try:
                    line = self._results.answered(row, call.custom_id, await run())
                    break
                except ReplicaLostError:
                    run = await call.prepare()
        except Exception as error:
            if (death := self._service.engine.failure) is not None:
                raise copy(death) from None
            if not isinstance(error, ApiError | TokenmillError):
                logger.exception("Line %d could not be answered.", row.line)
            line = self._results.failed(row, call.custom_id, describe(error))
        self._window.answered(size, len(line.data))
        self._summary.answered(line)
        return line

    async def _write_next(self) -> None:
        """Waits for the oldest row, and writes it with those after it that are ready."""
        waiting = self._unwritten
        await asyncio.shield(waiting[0])
        lines, size = [], 0
        while waiting and size < _BYTES_PER_WRITE and waiting[0].done() and waiting[0].exception() is None:
            lines.append(waiting.popleft().result().data)
            size += len(lines[-1])
        await _in_thread(lambda: self._sink.write(b"".join(lines)))
        self._window.written(len(lines), size)


def _in_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    """A slow disk or reader must not keep the loop from the engine. Unlike an executor's, it delays no exit."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Exception as error:
            return outcome.set_exception(error)
        outcome.set_result(None)

    threading.Thread(target=run, name="tokenmill-writer", daemon=True).start()
    return asyncio.wrap_future(outcome)
