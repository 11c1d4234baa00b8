"""How requests' outputs come back from an engine in another process."""

import asyncio
from contextlib import suppress
from copy import copy

from tokenmill.api.reply import Reply


class Stream:
    """The replies to requests that were submitted together. Iterating gives those that have news, until all are done.

    Nothing queues up behind a slow reader: news gathers in the replies, and is taken in one piece.
    """

    def __init__(self, replies: list[Reply], *, incremental: bool) -> None:
        self.replies = replies
        self._incremental = incremental  # otherwise a reply has news only once it is finished
        self._changed: dict[Reply, None] = {}
        self._num_unfinished = len(replies)
        self._failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._woken: asyncio.Future[None] | None = None  # an Event would cost a tenth of each chunk's time

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[Reply]:
        while not self._changed and self._failure is None:
            if self._num_unfinished == 0:
                raise StopAsyncIteration
            self._woken = self._loop.create_future()
            await self._woken
        return self.take_news()

    def take_news(self) -> list[Reply]:
        """Without waiting. A failure is raised once there is no news left."""
        if not self._changed and self._failure is not None:
            raise copy(self._failure)  # the original would keep the reader's frames alive
        changed, self._changed = list(self._changed), {}
        return changed

    def note(self, reply: Reply) -> None:
        self._num_unfinished -= reply.finished
        if self._incremental or reply.finished:
            self._changed[reply] = None
            self._wake()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._incremental = False  # or the tokens of other replicas could keep a slow reader from the error
        with suppress(RuntimeError):  # its reader's event loop may be closed by now
            self._wake()

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)
