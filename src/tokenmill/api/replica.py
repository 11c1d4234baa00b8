"""One engine process as the front sees it: its unfinished jobs, the answers that it owes, and its watchdog."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from tokenmill import link, upkeep
from tokenmill.api.child import Child
from tokenmill.api.observer import JobProgress, Observer
from tokenmill.api.reply import Reply
from tokenmill.api.stream import Stream
from tokenmill.config.adapter import AdapterFiles
from tokenmill.errors import EngineDeadError
from tokenmill.plan import DraftCounts, Limits, Load, Update


class Replica:
    """It tells `on_fault` of a death or a hang, and that calls `fail`. Call `attach` before giving it work."""

    def __init__(
        self,
        index: int,
        child: Child,
        limits: Limits,
        stall_seconds: float,
        on_fault: Callable[["Replica", EngineDeadError], None],
    ) -> None:
        self.index = index
        self.child = child
        self.limits = limits
        self.load = Load(drafts=DraftCounts.zero(limits.speculation.max_length) if limits.speculation else None)
        self.observers: list[Observer] = []
        self.failure: EngineDeadError | None = None
        self.num_prompt_tokens = 0  # of the unfinished jobs
        self._jobs: dict[int, tuple[Stream, Reply, JobProgress]] = {}
        self._resets: deque[asyncio.Future[bool]] = deque()
        self._loads: deque[asyncio.Future[link.AdapterLoaded]] = deque()
        self._orders: deque[asyncio.Future[upkeep.Outcome]] = deque()
        self.outcome = upkeep.Outcome()  # of the latest order
        self._on_fault = on_fault
        self._stall_seconds = stall_seconds
        self._watchdog: asyncio.TimerHandle | None = None
        self._aborted_at = 0.0

    @property
    def num_jobs(self) -> int:
        return len(self._jobs)

    @property
    def owes_outcome(self) -> bool:
        return bool(self._orders)

    def unfinished_jobs(self) -> Iterator[JobProgress]:
        return (progress for _, _, progress in self._jobs.values())

    def attach(self) -> None:
        """Moves to the running event loop, and catches up with a death that came while none listened."""
        if self.failure is None and not self.child.is_listening_here():
            self._watchdog = None
            self.child.listen(self._hear, self._mourn)

    def add(self, stream: Stream, replies: Sequence[Reply]) -> None:
        self._expect_news()
        for reply in replies:
            for observer in self.observers:
                observer.submitted(reply.request)
            for job in reply.request.jobs:
                self._jobs[job.id] = stream, reply, JobProgress(reply.request, job, reply.choices[job.id])
                self.num_prompt_tokens += len(job.prompt_token_ids)
        self.child.send(link.Add.of([job for reply in replies for job in reply.request.jobs]))

    def abort(self, stream: Stream) -> None:
        if job_ids := [job_id for reply in stream.replies for job_id in reply.choices if job_id in self._jobs]:
            self._aborted_at = time.monotonic()
            self.child.send(link.Abort(job_ids))
            self._record([Update(job_id, [], "abort") for job_id in job_ids])

    def abort_all(self) -> None:
        for stream in {stream for stream, _, _ in self._jobs.values()}:
            self.abort(stream)

    def obey(self, order: upkeep.Sendable) -> asyncio.Future[upkeep.Outcome]:
        return self._ask(link.Keep(order), self._orders)

    def reset_prefix_cache(self) -> asyncio.Future[bool]:
        return self._ask(link.ResetPrefixCache(), self._resets)

    def load_adapter(self, files: AdapterFiles) -> asyncio.Future[link.AdapterLoaded]:
        return self._ask(link.LoadAdapter(files), self._loads)

    def fail(self, reason: EngineDeadError) -> None:
        """Kills the process. Whoever is waiting for it gets `reason`."""
        if self.failure is not None:
            return
        self.failure = reason
        self.child.kill()
        for stream, _, _ in self._jobs.values():
            stream.fail(reason)
        self._jobs.clear()
        self.num_prompt_tokens = 0
        answers: list[asyncio.Future[Any]] = [*self._resets, *self._loads, *self._orders]
        for answer in answers:
            if not answer.done():
                with suppress(RuntimeError):  # its event loop may be closed by now
                    answer.set_exception(copy(reason))
        for observer in self.observers:
            observer.died(reason)

    def _ask(self, command: link.Command, answers: deque[asyncio.Future[Any]]) -> asyncio.Future[Any]:
        self._expect_news()
        answers.append(asyncio.get_running_loop().create_future())
        self.child.send(command)
        return answers[-1]

    def _hear(self, news: link.News) -> None:
        if isinstance(news, link.Report):
            self.load = news.load
            if stopped_here := self._record(news.updates):
                self.child.send(link.Abort(stopped_here))
            for observer in self.observers:
                observer.stepped(news.load)
        elif isinstance(news, link.PrefixCacheReset):
            if not (answer := self._resets.popleft()).done():
                answer.set_result(news.done)
        elif isinstance(news, link.AdapterLoaded):
            if not (load := self._loads.popleft()).done():
                load.set_result(news)
        elif isinstance(news, link.Kept):
            self.outcome = news.outcome
            if not (order := self._orders.popleft()).done():
                order.set_result(news.outcome)
            self._expect_news()
        elif isinstance(news, link.Failed):
            self._mourn(EngineDeadError(news.message))

    def _mourn(self, error: EngineDeadError) -> None:
        if self.failure is None:
            self._on_fault(self, error)

    def _record(self, updates: list[Update]) -> list[int]:
        """Returns the jobs that a stop string has ended, which the engine knows nothing of."""
        now, stopped_here = time.time(), []
        for update in updates:
            if update.job_id not in self._jobs:  # the engine was a step or two ahead of its abort
                continue
            stream, reply, progress = self._jobs[update.job_id]
            num_before = len(progress.choice.token_ids)
            choice = reply.record(update)
            if update.token_ids or update.pooled is not None:
                if progress.first_token_time is None:
                    progress.first_token_time, progress.scheduled_time = now, update.scheduled_time
                    progress.num_cached_tokens = update.num_cached_tokens
                for observer in self.observers:
                    observer.generated(progress, len(choice.token_ids) - num_before, now)
                progress.last_token_time = now
            if choice.finish_reason is not None:
                del self._jobs[update.job_id]
                self.num_prompt_tokens -= len(progress.job.prompt_token_ids)
                if update.finish_reason is None:
                    stopped_here.append(update.job_id)
                for observer in self.observers:
                    observer.finished(progress, now)
            stream.note(reply)
        return stopped_here

    def _owes_news(self) -> bool:
        """An abort gets a report too, so a hang is noticed even after every client has given up.

        An order may take as long as a download does, and the engine says nothing meanwhile.
        """
        if self._orders:
            return False
        return bool(self._jobs or self._resets or self._loads) or self._aborted_at > self.child.last_heard

    def _expect_news(self) -> None:
        if not self._owes_news():
            self.child.last_heard = time.monotonic()  # it had nothing to say until now
        if self._watchdog is None:
            self._watchdog = asyncio.get_running_loop().call_later(self._stall_seconds, self._check_progress)

    def _check_progress(self) -> None:
        self._watchdog = None
        if not self._owes_news():
            return
        if (left := self.child.last_heard + self._stall_seconds - time.monotonic()) > 0:
            self._watchdog = asyncio.get_running_loop().call_later(left, self._check_progress)
            return
        self._mourn(
            EngineDeadError(
                f"The engine made no progress for {self._stall_seconds:g} s; "
                "if its steps can take that long, raise TOKENMILL_ENGINE_ITERATION_TIMEOUT_S."
            )
        )
