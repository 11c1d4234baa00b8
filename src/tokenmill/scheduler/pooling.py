"""Schedulers for jobs that end with their prompts. A chunk that *samples* is then one that completes its job."""

import heapq
import time
from array import array
from dataclasses import replace

from tokenmill.plan import NO_TOKEN, Chunk, Job, Limits, Load, Plan, StepResult, Update
from tokenmill.pooled import TOKEN_TASKS
from tokenmill.scheduler.scheduler import Scheduler

_FLOAT_BYTES = 4
_NO_BLOCKS = array("i")


def _ended(job_id: int, pooled: bytes | None, num_cached_tokens: int, scheduled_time: float | None) -> Update:
    if pooled is None:
        return Update(job_id, [], "error", error="The result held NaN or infinity. Try dtype='float32'.")
    return Update(job_id, [], "stop", None, None, num_cached_tokens, scheduled_time, None, pooled)


class PoolingScheduler(Scheduler):
    """For decoders. To the scheduler below it, each job draws one token, so chunks and cache hits work as ever."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._rows: dict[int, bytearray | None] = {}  # so far, of jobs that want one for each token; None: not finite

    def add(self, job: Job) -> None:
        assert job.pooling is not None
        if job.pooling.task in TOKEN_TASKS:  # the cache holds no hidden states, so they may find nothing in it
            job = replace(job, cache_salt=b"\xfe%d" % job.id)  # no text begins with \xfe
            self._rows[job.id] = bytearray()
        super().add(job)

    def abort(self, job_id: int) -> None:
        self._rows.pop(job_id, None)
        super().abort(job_id)

    def record(self, plan: Plan, result: StepResult) -> list[Update]:
        whole: dict[int, bytes | None] = {}
        for chunk in plan.chunks:
            job_id, pooled = chunk.job.id, result.pooled.get(chunk.job.id)
            if job_id in self._rows:
                pooled = self._gather(chunk, pooled)
            if chunk.samples:
                whole[job_id] = pooled
        draws = StepResult([NO_TOKEN if pooled is None else 0 for pooled in whole.values()])
        return [
            _ended(update.job_id, whole[update.job_id], update.num_cached_tokens, update.scheduled_time)
            for update in super().record(plan, draws)
        ]

    def _gather(self, chunk: Chunk, new_rows: bytes | None) -> bytes | None:
        """Returns all of the job's rows with its last chunk. After a preemption some come again."""
        job, rows = chunk.job, self._rows[chunk.job.id]
        assert job.pooling is not None
        if rows is None or new_rows is None:
            rows = self._rows[job.id] = None
        else:
            rows[chunk.start * job.pooling.width * _FLOAT_BYTES :] = new_rows
        if chunk.samples:
            del self._rows[job.id]
        return bytes(rows) if chunk.samples and rows is not None else None


class EncoderScheduler(Scheduler):
    """Packs whole prompts into steps. They hold no blocks: the runner has room for any step within the limits."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._queue: list[tuple[int, int, Job]] = []  # a heap by priority and arrival, which aborted jobs leave late
        self._queued: set[int] = set()
        self._planned: dict[int, float] = {}  # by job id: when
        self._num_added = self._num_encoded_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self._queued or self._planned)

    def load(self) -> Load:
        return Load(len(self._planned), len(self._queued), num_computed_tokens=self._num_encoded_tokens)

    def add(self, job: Job) -> None:
        self._num_added += 1
        self._queued.add(job.id)
        heapq.heappush(self._queue, (job.priority, self._num_added, job))

    def abort(self, job_id: int) -> None:
        self._queued.discard(job_id)
        self._planned.pop(job_id, None)

    def plan(self) -> Plan | None:
        queue, queued, now = self._queue, self._queued, time.time()
        chunks: list[Chunk] = []
        budget, max_num_seqs = self.limits.max_num_batched_tokens, self.limits.max_num_seqs
        while queue and len(chunks) < max_num_seqs:
            job = queue[0][2]
            if job.id in queued:
                if len(job.prompt_token_ids) > budget:
                    break
                budget -= len(job.prompt_token_ids)
                queued.remove(job.id)
                self._planned[job.id] = now
                token_ids = array("i", array("I", job.prompt_token_ids).tobytes())  # "I" converts faster
                chunks.append(Chunk(job, 0, token_ids, _NO_BLOCKS, False, True))
            heapq.heappop(queue)
        return Plan(chunks, self.limits.max_num_batched_tokens - budget) if chunks else None

    def record(self, plan: Plan, result: StepResult) -> list[Update]:
        self._num_encoded_tokens += plan.num_tokens
        planned, pooled = self._planned, result.pooled
        job_ids = [chunk.job.id for chunk in plan.chunks]
        return [_ended(each, pooled.get(each), 0, planned.pop(each)) for each in job_ids if each in planned]
