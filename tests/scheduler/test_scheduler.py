"""The scheduler against a make-believe device that remembers which tokens lie behind each slot of the cache."""

import zlib
from collections import Counter, deque
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.plan import NO_TOKEN, Job, Limits, LogitEdits, Sampling, StepResult, TokenScore
from tokenmill.scheduler.scheduler import Scheduler

VOCAB_SIZE = 3  # small, so that prefixes are shared and stop tokens come up
POISON = 9  # a prompt that holds it draws NO_TOKEN


def next_token(token_ids):
    return NO_TOKEN if POISON in token_ids else zlib.crc32(bytes(token_ids)) % VOCAB_SIZE


def expected_output(job):
    token_ids = list(job.prompt_token_ids)
    for _ in range(job.max_tokens):
        if next_token(token_ids) == NO_TOKEN:
            return [], "error"
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in job.stop_token_ids:
            return token_ids[len(job.prompt_token_ids) :], "stop"
    return token_ids[len(job.prompt_token_ids) :], "length"


class Device:
    """A slot holds ((salt, adapter), every token up to its own), as real keys depend on all of those."""

    def __init__(self, limits):
        self.limits, self.slots, self.drawn = limits, {}, []
        self.adapter_in, self.fills = {}, []

    def run(self, plan):
        limits = self.limits
        assert 0 < sum(len(chunk.token_ids) for chunk in plan.chunks) <= limits.max_num_batched_tokens
        assert len({chunk.job.id for chunk in plan.chunks}) == len(plan.chunks) <= limits.max_num_seqs
        assert [chunk.decoding for chunk in plan.chunks] == sorted((c.decoding for c in plan.chunks), reverse=True)
        assert plan.adapter_slots.keys() == {chunk.job.adapter for chunk in plan.chunks} - {None}
        assert len(set(plan.adapter_slots.values())) == len(plan.adapter_slots)
        for adapter, slot in plan.adapter_slots.items():
            assert 0 <= slot < limits.num_adapter_slots
            if self.adapter_in.get(slot) != adapter:
                self.adapter_in[slot] = adapter
                self.fills.append(adapter)
        written = set()
        for chunk in sorted(plan.chunks, key=lambda chunk: chunk.start):  # whoever fills a shared block starts earlier
            assert len(chunk.blocks) == -(-chunk.end // limits.block_size)
            assert all(0 <= block < limits.num_blocks for block in chunk.blocks)
            so_far = self.slots[self.slot(chunk, chunk.start - 1)][1] if chunk.start else ()
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                so_far += (self.resolve(token_id),)
                assert self.slot(chunk, position) not in written
                written.add(self.slot(chunk, position))
                self.slots[self.slot(chunk, position)] = ((chunk.job.cache_salt, chunk.job.adapter), so_far)

        drawn, prompt_scores = [], {}
        for chunk in plan.chunks:
            slots = [self.slot(chunk, position) for position in range(chunk.end)]
            token_ids = self.slots[slots[-1]][1]
            assert [self.slots[slot] for slot in slots] == [
                ((chunk.job.cache_salt, chunk.job.adapter), token_ids[: i + 1]) for i in range(chunk.end)
            ]
            assert list(token_ids[: len(chunk.job.prompt_token_ids)]) == chunk.job.prompt_token_ids[: chunk.end]
            assert not chunk.decoding or (len(chunk.token_ids) == 1 and written.isdisjoint(slots[:-1]))
            if chunk.samples:
                drawn.append(next_token(token_ids))
                assert chunk.job.sampling.edits is None or tuple(map(self.resolve, chunk.history)) == token_ids
            if chunk.scored:
                assert chunk.start <= chunk.scored.start and chunk.scored.stop <= chunk.end
                prompt_scores[chunk.job.id] = [TokenScore(0.0, position, [], []) for position in chunk.scored]
        self.drawn = drawn
        return StepResult(drawn, {}, prompt_scores)

    def slot(self, chunk, position):
        return chunk.blocks[position // self.limits.block_size], position % self.limits.block_size

    def resolve(self, token_id):
        return max(self.drawn[-1 - token_id], 0) if token_id < 0 else token_id


class Loop:
    def __init__(self, limits, depth=1):
        self.scheduler, self.device, self.depth = Scheduler(limits), Device(limits), depth
        self.in_flight, self.updates = deque(), []

    def step(self):
        while len(self.in_flight) < self.depth and (plan := self.scheduler.plan()):
            self.in_flight.append((plan, self.device.run(plan)))
            self.audit()
        assert self.in_flight or not self.scheduler.has_work, "stuck"
        if self.in_flight:
            self.updates += self.scheduler.record(*self.in_flight.popleft())
        self.audit()

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.has_work or self.in_flight):
                return
            self.step()
        raise AssertionError("a request never ends")

    def audit(self):
        pool = self.scheduler.pool
        assert pool._holders == Counter(
            block for request in self.scheduler._requests.values() for block in request.blocks
        )
        assert sorted([*pool._holders, *pool._blank, *pool._evictable]) == list(range(pool._num_touched))
        assert {block: key for key, block in pool._block_by_hash.items()} == pool._hash_by_block
        assert pool._hash_by_block.keys().isdisjoint(pool._blank)
        running = [request.job.adapter for request in self.scheduler._running]
        assert dict(self.scheduler._adapter_slots._holders) == dict(Counter(filter(None, running)))

    def run(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        self.drain()

    def finish_order(self):
        return [update.job_id for update in self.updates if update.finish_reason]

    def num_cached(self, job_id):
        return next(update.num_cached_tokens for update in self.updates if update.job_id == job_id)


@st.composite
def scenarios(draw):
    block_size, chunked = draw(st.sampled_from([1, 2, 4])), draw(st.integers(0, 4)) > 0
    limits = Limits(
        max_model_len=24,
        max_num_seqs=draw(st.integers(1, 6)),
        max_num_batched_tokens=draw(st.integers(1, 30)) if chunked else 24,
        num_blocks=24 // block_size + draw(st.integers(0, 8)),
        block_size=block_size,
        prefix_caching=draw(st.integers(0, 4)) > 0,
        chunked_prefill=chunked,
        num_adapter_slots=draw(st.integers(0, 2)),
    )
    adapters = [None, b"a", b"b", b"c"] if limits.num_adapter_slots else [None]
    stem = draw(st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=12, max_size=12))
    actions = []
    for job_id in range(draw(st.integers(1, 10))):
        prompt = stem[: draw(st.integers(1, 12))] + draw(
            st.lists(st.sampled_from([0, 1, 2] * 4 + [POISON]), max_size=4)
        )
        sampling = Sampling(
            edits=draw(st.sampled_from([None, LogitEdits()])), prompt_logprobs=draw(st.sampled_from([None, None, 0]))
        )
        stops, salt = draw(st.sampled_from([(), (), (0,)])), draw(st.sampled_from([b"", b"", b"other"]))
        max_tokens, priority = draw(st.integers(1, 24 - len(prompt))), draw(st.integers(-1, 1))
        actions.append(
            Job(job_id, prompt, max_tokens, sampling, frozenset(stops), priority, salt, draw(st.sampled_from(adapters)))
        )
        actions += draw(st.lists(st.sampled_from(["step"] * 6 + ["reset", draw(st.integers(0, job_id))]), max_size=5))
    return limits, draw(st.integers(1, 3)), actions


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(scenarios())
def test_every_job_ends_with_the_tokens_it_would_get_alone_and_no_block_leaks(scenario):
    limits, depth, actions = scenario
    loop, updates_at_abort = Loop(limits, depth), {}
    for action in actions:
        if isinstance(action, Job):
            loop.scheduler.add(action)
        elif action == "step":
            loop.step()
        elif action == "reset":
            loop.scheduler.reset_prefix_cache()
        else:
            loop.scheduler.abort(action)
            updates_at_abort.setdefault(action, len(loop.updates))
    loop.drain()

    assert loop.scheduler.pool.num_free == limits.num_blocks
    for job in (action for action in actions if isinstance(action, Job)):
        updates = [update for update in loop.updates if update.job_id == job.id]
        token_ids, (expected, reason) = (
            [token for update in updates for token in update.token_ids],
            expected_output(job),
        )
        if job.id in updates_at_abort:
            assert token_ids == expected[: len(token_ids)]
            assert all(update.job_id != job.id for update in loop.updates[updates_at_abort[job.id] :])
            continue
        assert token_ids == expected
        assert [update.finish_reason for update in updates] == [None] * (len(updates) - 1) + [reason]
        if job.sampling.prompt_logprobs is not None and reason != "error":
            assert [score.rank for score in updates[0].prompt_scores] == list(range(len(job.prompt_token_ids) - 1))


ROOMY = Limits(max_model_len=32, max_num_seqs=4, max_num_batched_tokens=64, num_blocks=32, block_size=4)
PROMPT = [0, 1, 2] * 3


def test_jobs_in_one_step_share_their_prefix_but_compute_their_last_token():
    loop = Loop(ROOMY)
    loop.run(Job(0, PROMPT, 2), Job(1, PROMPT, 2), Job(2, PROMPT[:8], 2), Job(3, PROMPT, 2, cache_salt=b"apart"))
    assert [loop.num_cached(job_id) for job_id in range(4)] == [0, 8, 4, 0]


def test_a_conversations_next_turn_finds_the_reply_in_the_cache():
    loop = Loop(ROOMY, depth=2)
    loop.run(first := Job(0, PROMPT, 8))
    loop.run(Job(1, PROMPT + expected_output(first)[0] + [1], 1))
    assert loop.num_cached(1) == 16


def test_resetting_the_prefix_cache_waits_for_running_jobs():
    loop = Loop(ROOMY)
    loop.scheduler.add(Job(0, PROMPT, 4))
    loop.step()
    assert not loop.scheduler.reset_prefix_cache()
    loop.drain()
    assert loop.scheduler.reset_prefix_cache()
    loop.run(Job(1, PROMPT, 1))
    assert loop.num_cached(1) == 0


def test_a_failed_job_leaves_nothing_in_the_cache():
    loop = Loop(ROOMY)
    loop.run(Job(0, [*PROMPT, POISON], 4))
    loop.run(Job(1, PROMPT, 1))
    assert loop.num_cached(1) == 0


def test_lower_priority_values_run_first_and_are_preempted_last():
    loop = Loop(Limits(max_model_len=16, max_num_seqs=2, max_num_batched_tokens=16, num_blocks=4, block_size=4))
    loop.run(*(Job(job_id, [job_id] * 4, 12, priority=priority) for job_id, priority in enumerate([5, 1, -3, 1])))
    assert loop.finish_order() == [2, 1, 3, 0]
    assert loop.scheduler.num_preemptions > 0


def test_a_long_prompt_does_not_stall_the_jobs_that_are_decoding():
    loop = Loop(Limits(max_model_len=32, max_num_seqs=2, max_num_batched_tokens=4, num_blocks=32, block_size=4))
    loop.run(Job(0, [1], 8), Job(1, PROMPT * 3, 1))
    assert [update.job_id for update in loop.updates] == [0] * 8 + [1]


def test_the_next_step_is_planned_before_the_last_is_recorded():
    scheduler = Scheduler(ROOMY)
    scheduler.add(Job(0, PROMPT, 2))
    scheduler.plan()
    (chunk,) = scheduler.plan().chunks
    assert (chunk.decoding, chunk.start, list(chunk.token_ids)) == (True, 9, [-1])
    assert scheduler.plan() is None


ONE_SLOT, TWO_SLOTS = (replace(ROOMY, num_adapter_slots=count) for count in (1, 2))


def test_jobs_that_lack_a_slot_let_others_go_ahead():
    loop = Loop(ONE_SLOT, depth=2)
    loop.run(*(Job(job_id, [1], 4, adapter=each) for job_id, each in enumerate([b"a", b"b", b"a", None, b"b"])))
    assert loop.finish_order() == [0, 2, 3, 1, 4]
    assert loop.device.fills == [b"a", b"b"]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([b"a", b"b", None]), min_size=1, max_size=5), st.integers(1, 3), st.integers(2, 6))
def test_endless_jobs_for_the_adapters_in_the_slots_starve_no_other(pattern, depth, length):
    loop = Loop(replace(TWO_SLOTS, max_num_seqs=16), depth)
    for job_id, adapter in enumerate([b"a", b"b", b"c", b"d"]):
        loop.scheduler.add(Job(job_id, [1], 6, adapter=adapter))
    for job_id in range(4, 44):
        loop.scheduler.add(Job(job_id, [1], length, adapter=pattern[job_id % len(pattern)]))
        loop.step()
    assert {2, 3} <= set(loop.finish_order())


def test_a_lower_priority_does_not_prolong_the_wait_for_a_slot():
    loop = Loop(ONE_SLOT)
    loop.scheduler.add(Job(0, [1], 4, adapter=b"a"))
    loop.step()
    loop.run(Job(1, [1], 20, adapter=b"a"), Job(2, [1], 2, priority=-1, adapter=b"b"))
    assert loop.finish_order() == [0, 2, 1]


def test_a_slot_reopens_when_the_job_that_claimed_it_is_aborted():
    loop = Loop(ONE_SLOT)
    for job in Job(0, [1], 20, adapter=b"a"), Job(1, [1], 2, adapter=b"b"), Job(2, [1], 2, adapter=b"a"):
        loop.scheduler.add(job)
        loop.step()
    loop.scheduler.abort(1)
    loop.drain()
    assert loop.finish_order() == [2, 0]


def test_the_slot_that_was_used_least_recently_is_reused():
    loop = Loop(TWO_SLOTS)
    for job_id, adapter in enumerate([b"a", b"b", b"a", b"c", b"a", b"b"]):
        loop.run(Job(job_id, [1], 1, adapter=adapter))
    assert loop.device.fills == [b"a", b"b", b"c", b"b"]


def test_a_plan_that_ran_without_its_adapter_leaves_nothing_in_the_cache():
    loop = Loop(ONE_SLOT)
    loop.scheduler.add(Job(0, PROMPT, 2, adapter=b"a"))
    plan = loop.scheduler.plan()
    assert [update.error for update in loop.scheduler.fail_adapter(b"a", "gone")] == ["gone"]
    assert loop.scheduler.record(plan, loop.device.run(plan)) == []
    loop.run(Job(1, PROMPT, 1, adapter=b"a"))
    assert loop.num_cached(1) == 0
