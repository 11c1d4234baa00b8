"""Spends one budget of tokens a step. Prefill, chunked prefill, decode and cache hits are all the same operation."""

import heapq
from bisect import insort
from collections import Counter

from tokenmill.plan import Chunk, Job, Limits, Load, Plan, StepResult, Update
from tokenmill.scheduler.adapter_slots import AdapterSlots
from tokenmill.scheduler.pipeline import Share, next_share
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.states import StateTables, WindowStateTables
from tokenmill.scheduler.tables import BlockTables, Hit
from tokenmill.scheduler.windows import WindowTables


class Scheduler:
    """Plans may run ahead of results, but must be run, and recorded, in the order in which they were made.

    That order is what makes it safe to publish a block as soon as a plan is to fill it, and to hand on a block
    that a plan in flight still uses.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._tables = _new_tables(limits)
        self.pool = self._tables.pool
        self.num_preemptions = 0
        self._num_computed_tokens = 0
        self._requests: dict[int, Request] = {}  # by job id: every unfinished one
        self._running: list[Request] = []  # those that hold blocks, by rank
        self._waiting: list[Request] = []  # a heap, from which finished requests leave when they reach the top
        self._num_abandoned = 0  # requests that have ended while they waited, since the last sweep
        self._users: Counter[bytes | None] = Counter()  # by adapter: the unfinished requests
        self._begun_users: Counter[bytes | None] = Counter()  # and those of them that have been in a plan
        self._adapter_slots = AdapterSlots(limits.num_adapter_slots)
        self._num_arrivals = 0
        self._num_plans = 0

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def load(self) -> Load:
        num_running, usage = len(self._running), self._tables.usage
        return Load(
            num_running, len(self._requests) - num_running, usage, self.num_preemptions, self._num_computed_tokens
        )

    def add(self, job: Job) -> None:
        self._enqueue(Request(job, self._num_arrivals, self.limits.switch_length, self.limits.lookahead))

    def abort(self, job_id: int) -> None:
        if job_id in self._requests:
            self._finish(self._requests[job_id])

    def adapters_in_use(self, *, begun: bool) -> set[bytes | None]:
        """Those of all unfinished jobs, or with `begun` only of the jobs that have been in a plan."""
        return set(self._begun_users if begun else self._users)

    def fail_adapter(self, adapter: bytes, cause: str) -> list[Update]:
        """Ends its jobs. The latest plan runs without its weights, so what that plan computes for them is withdrawn."""
        failed = [request for request in self._requests.values() if request.job.adapter == adapter]
        for request in failed:
            self._finish(request, poisoned=True)
        return [Update(request.job.id, [], "error", error=cause) for request in failed]

    def reset_prefix_cache(self) -> bool:
        """Refuses while requests run: they would go on to publish blocks that were computed before the reset."""
        if not self._running:
            self._tables.withdraw_all()
        return not self._running

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can be computed until a result is recorded."""
        chunks: list[Chunk] = []
        self._tables.begin_plan()
        if self.limits.switch_length:
            for request in [request for request in self._running if request.must_turn_long]:
                self._send_back(request)
        share = next_share(self._running, self._waiting, self.limits)
        budget = self._admit_waiting(chunks, self._continue_running(chunks, share))
        if not chunks:
            return None
        # Longest first: a GPU that starts on the longest contexts is not left waiting for one at the end.
        chunks.sort(key=lambda chunk: -chunk.start if chunk.decoding else 1)
        self._num_plans += 1
        for draw, request in enumerate([self._requests[chunk.job.id] for chunk in chunks if chunk.samples]):
            request.num_pending += 1
            request.last_draw = (self._num_plans, draw)
        return Plan(chunks, share.tokens - budget, self._adapter_slots.used_by(chunks))

    def record(self, plan: Plan, result: StepResult) -> list[Update]:
        """Takes in a step's tokens. Those of jobs that finished while it was in flight are surplus, and dropped."""
        self._num_computed_tokens += plan.num_tokens
        for job_id, scores in result.prompt_scores.items():
            if job_id in self._requests:
                self._requests[job_id].add_prompt_scores(scores)
        updates = []
        drawing = [self._requests.get(chunk.job.id) for chunk in plan.chunks if chunk.samples]
        for request, token_id in zip(drawing, result.token_ids, strict=True):
            if request is not None:
                update = request.receive(token_id, result.scores.get(request.job.id))
                updates.append(update)
                if update.finish_reason is not None:
                    self._finish(request, poisoned=update.finish_reason == "error")
        return updates

    def _enqueue(self, request: Request) -> None:
        self._enrol(request)
        self._num_arrivals += 1
        heapq.heappush(self._waiting, request)

    def _enrol(self, request: Request) -> None:
        """It counts as unfinished until `_finish`."""
        self._requests[request.job.id] = request
        self._users[request.job.adapter] += 1
        if request.has_begun:
            self._begun_users[request.job.adapter] += 1

    def _continue_running(self, chunks: list[Chunk], share: Share) -> int:
        # Preemption pops from the end of the list being walked, so it never takes a request that is in this plan.
        block_size, budget, next_chunk = self.limits.block_size, share.tokens, self._tables.next_chunk
        latest_plan = self._num_plans if self.limits.num_stages == 1 else None  # the last stage draws, the first embeds
        for request in self._running:
            num_tokens = min(request.num_uncomputed(latest_plan), budget)
            if request.job.images:
                num_tokens = self._cut(request, request.num_computed, num_tokens)
            if num_tokens == 0:
                continue
            if request.num_computed + num_tokens > request.room:
                num_tokens = self._tables.cut(request, num_tokens)
                if not self._grow(request, request.num_computed + num_tokens):
                    break
            chunks.append(next_chunk(request, num_tokens, block_size))
            self._publish(request)
            budget -= num_tokens
            if len(chunks) == share.running:
                break
        return budget

    def _grow(self, request: Request, end: int) -> bool:
        """Finds room for a chunk by preempting the last in rank, which may be the request itself."""
        self._tables.slide(request)
        while not self._tables.extend(request, end):
            self._preempt(victim := self._running[-1])
            if victim is request:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._send_back(request)
        self.num_preemptions += 1

    def _send_back(self, request: Request) -> None:
        """To wait, and to be computed again."""
        self._running.remove(request)
        self._release(request)
        heapq.heappush(self._waiting, request)

    def _admit_waiting(self, chunks: list[Chunk], budget: int) -> int:
        block_size = self.limits.block_size
        early: list[Request] = []  # they keep their places, and begin with the next plan
        for request in self._adapter_slots.recall():
            heapq.heappush(self._waiting, request)
        while self._waiting and budget and self._has_seat(request := self._waiting[0], len(early)):
            if request.job.id not in self._requests:
                self._take_first()
                continue
            if self._adapter_slots.sets_aside(request, self._num_arrivals):
                heapq.heappop(self._waiting)
                continue
            if request.num_pending:  # preempted with a token in flight, which will be good when it comes
                break
            if request.must_turn_long:
                request.turn_long()
            hit = self._find_cached(request)
            if hit.is_early:
                early.append(self._take_first())
                continue
            start, length = hit.num_blocks * block_size, len(request.token_ids)
            end = start + self._cut(request, start, min(length - start, budget))
            if end == start or (end < length and not self.limits.chunked_prefill):
                break
            if not self._tables.open(request, hit, end):
                break
            insort(self._running, self._take_first())
            self._adapter_slots.hold(request)
            self._begun_users[request.job.adapter] += not request.has_begun
            request.admit(hit.num_blocks, block_size)
            chunks.append(self._tables.next_chunk(request, end - start, block_size))
            self._publish(request)
            budget -= end - start
        for request in early:
            heapq.heappush(self._waiting, request)
        return budget

    def _has_seat(self, request: Request, num_promised: int) -> bool:
        return len(self._running) + num_promised < self.limits.max_num_seqs

    def _take_first(self) -> Request:
        first = heapq.heappop(self._waiting)
        if (behind := self._adapter_slots.recall_behind(first)) is not None:
            heapq.heappush(self._waiting, behind)
        return first

    def _cut(self, request: Request, start: int, num_tokens: int) -> int:
        num_tokens = self._tables.cut(request, num_tokens)
        return request.with_whole_images(start, num_tokens) if self.limits.whole_image_tokens else num_tokens

    def _find_cached(self, request: Request) -> Hit:
        most = request.num_reusable() // self.limits.block_size if self.limits.prefix_caching else 0
        return self._tables.find(request, most)

    def _publish(self, request: Request) -> None:
        """Offers the prefix cache each block whose tokens are all known and computed."""
        num_full = min(request.num_computed, request.num_hashable) // self.limits.block_size
        if num_full > request.num_published and self.limits.prefix_caching:
            self._tables.publish(request, range(request.num_published, num_full))
            request.num_published = num_full

    def _release(self, request: Request, *, poisoned: bool = False) -> None:
        if poisoned:  # whatever made its logits NaN must not be kept for others to find
            self._tables.withdraw(request)
        else:
            self._publish(request)
        self._tables.close(request)
        self._adapter_slots.release(request)
        request.num_computed = request.num_published = 0

    def _finish(self, request: Request, *, poisoned: bool = False) -> None:
        del self._requests[request.job.id]
        _count_down(self._users, request.job.adapter)
        if request.has_begun:
            _count_down(self._begun_users, request.job.adapter)
        if request.blocks:
            self._running.remove(request)
            self._release(request, poisoned=poisoned)
        else:
            self._adapter_slots.withdraw(request)
            self._num_abandoned += 1
        if self._num_abandoned > len(self._requests):
            self._sweep()

    def _sweep(self) -> None:
        """Drops finished requests from the line. In a busy engine, those of a low priority never reach its top."""
        waiting = self._waiting + self._adapter_slots.recall_all()
        self._waiting = [request for request in waiting if request.job.id in self._requests]
        heapq.heapify(self._waiting)
        self._num_abandoned = 0


def _count_down(counts: Counter[bytes | None], adapter: bytes | None) -> None:
    counts[adapter] -= 1
    if not counts[adapter]:
        del counts[adapter]


def _new_tables(limits: Limits) -> BlockTables:
    if limits.windows == (None,):
        return StateTables(limits) if limits.num_state_slots else BlockTables(limits)
    return WindowStateTables(limits) if limits.num_state_slots else WindowTables(limits)
