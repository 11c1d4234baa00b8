"""How far a job reads ahead: enough that no step is short of work, and no further."""

import asyncio
from collections.abc import Callable

from tokenmill.api.intake import Request
from tokenmill.api.observer import JobProgress, Observer
from tokenmill.errors import EngineDeadError
from tokenmill.plan import Load
from tokenmill.server.service import Service

MAX_HELD_BYTES = 512 * 2**20  # of rows that are being answered, and results that wait behind a slower row
_BYTES_PER_ROW = 1024  # beside its text
# What a row will ask of the engine shows only once it is tokenized, so few are taken on trust.
_MAX_PREPARING, _MAX_PREPARING_BYTES = 32, 32 * 2**20
# Jobs that have no token yet: the steps in flight and the next must find their fill, whatever ends meanwhile.
_STEPS_OF_JOBS = 3
_STEPS_OF_TOKENS = 16  # more, since a cached prefix costs a step nothing
_FEWEST_JOBS = 16


class Window:
    """It counts work and bytes, not the distance from the oldest row, so that one slow row holds nothing up."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._changed = asyncio.Event()
        replicas = service.engine.replicas
        self._queues = [_Queue(self._changed.set) for _ in replicas]
        for replica, queue in zip(replicas, self._queues, strict=True):
            replica.observers.append(queue)
        seats = sum(replica.limits.max_num_seqs for replica in replicas)
        self._enough_jobs = _STEPS_OF_JOBS * seats
        self._enough_tokens = _STEPS_OF_TOKENS * sum(replica.limits.max_num_batched_tokens for replica in replicas)
        self._max_unanswered = seats + max(self._enough_jobs, _FEWEST_JOBS)
        self._num_unanswered = self._num_preparing = self._preparing_bytes = self._held_bytes = 0

    async def room(self) -> None:
        """There is always room once every row has been written."""
        while not self._has_room():
            self._changed.clear()
            await self._changed.wait()

    def enter(self, row_bytes: int) -> None:
        self._num_unanswered += 1
        self._num_preparing += 1
        self._preparing_bytes += row_bytes
        self._held_bytes += row_bytes + _BYTES_PER_ROW

    def prepared(self, row_bytes: int) -> None:
        self._num_preparing -= 1
        self._preparing_bytes -= row_bytes
        self._changed.set()

    def answered(self, row_bytes: int, result_bytes: int) -> None:
        self._num_unanswered -= 1
        self._held_bytes += result_bytes - row_bytes
        self._changed.set()

    def written(self, num_rows: int, result_bytes: int) -> None:
        self._held_bytes -= result_bytes + num_rows * _BYTES_PER_ROW
        self._changed.set()

    def _has_room(self) -> bool:
        engine, args = self._service.engine, self._service.args
        num_jobs = sum(len(queue.tokens_of_job) for queue in self._queues)
        num_tokens = sum(queue.num_tokens for queue in self._queues)
        is_fed = num_jobs >= _FEWEST_JOBS and (num_jobs >= self._enough_jobs or num_tokens >= self._enough_tokens)
        return (
            not is_fed
            and self._num_unanswered < self._max_unanswered
            and self._held_bytes < MAX_HELD_BYTES
            and self._num_preparing < _MAX_PREPARING
            and self._preparing_bytes < _MAX_PREPARING_BYTES
            and engine.num_jobs + self._num_preparing < args.max_num_queued_reqs
            and engine.num_prompt_tokens < args.max_num_queued_tokens
        )


class _Queue(Observer):
    """A replica's jobs that have no token yet.

    A beam search gives none until it ends, so it may well be running. Its jobs count, and its prompt does not: enough
    jobs are more than can run at once, whereas enough tokens may be a few prompts that were computed long ago.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.tokens_of_job: dict[int, int] = {}
        self.num_tokens = 0
        self._on_change = on_change

    def submitted(self, request: Request) -> None:
        for job in request.jobs:
            self.tokens_of_job[job.id] = len(job.prompt_token_ids) if job.beams is None else 0
            self.num_tokens += self.tokens_of_job[job.id]

    def generated(self, progress: JobProgress, num_tokens: int, now: float) -> None:
        if progress.last_token_time is None:
            self.finished(progress, now)

    def finished(self, progress: JobProgress, now: float) -> None:
        self.num_tokens -= self.tokens_of_job.pop(progress.job.id, 0)

    def stepped(self, load: Load) -> None:
        self._on_change()

    def died(self, error: EngineDeadError) -> None:
        self.tokens_of_job, self.num_tokens = {}, 0
        self._on_change()
