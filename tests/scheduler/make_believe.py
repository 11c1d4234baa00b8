"""A make-believe device that remembers which tokens lie behind each slot of the cache, and jobs to run on it."""

import zlib
from collections import Counter, deque
from dataclasses import replace

from hypothesis import strategies as st

from tokenmill.plan import NO_STATE, NO_TOKEN, Job, Limits, LogitEdits, Sampling, StepResult, TokenScore
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.speculation.scheduler import SpeculativeScheduler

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


def origin(chunk, group):
    return chunk.job.cache_salt, chunk.job.adapter, chunk.is_long, group


class Device:
    """A slot holds (salt, adapter, factors, group) and every token up to its own, as real keys depend on all those."""

    def __init__(self, limits, model=next_token, draft_model=next_token):
        self.limits, self.model, self.slots, self.drawn = limits, model, {}, {}
        self.adapter_in, self.fills, self.plans, self.states = {}, [], [], {}
        self.draft = draft_model and Device(limits.in_one_group(), draft_model, None)

    def run(self, plan):
        drafts = []
        for step in plan.draft_steps:
            assert all(chunk.end <= self.limits.speculation.draft_context for chunk in step.chunks)
            self.draft.drawn = self.drawn | dict(enumerate(drafts, self.limits.max_draws))
            drafts += self.draft.compute(step).token_ids
        assert len(drafts) in (0, plan.num_drafts)
        assert sum(chunk.num_drafts for chunk in plan.chunks) == plan.num_drafts <= self.limits.max_drafts
        self.drawn |= dict(enumerate(drafts, self.limits.max_draws))
        self.fill_adapter_slots(plan)
        return replace(self.compute(plan), draft_ids=drafts)

    def fill_adapter_slots(self, plan):
        assert plan.adapter_slots.keys() == {chunk.job.adapter for chunk in plan.chunks} - {None}
        assert len(set(plan.adapter_slots.values())) == len(plan.adapter_slots)
        for adapter, slot in plan.adapter_slots.items():
            assert 0 <= slot < self.limits.num_adapter_slots
            if self.adapter_in.get(slot) != adapter:
                self.adapter_in[slot] = adapter
                self.fills.append(adapter)

    def compute(self, plan):
        limits = self.limits
        self.plans.append(plan)
        assert (
            0 < sum(len(chunk.token_ids) for chunk in plan.chunks) == plan.num_tokens <= limits.max_num_batched_tokens
        )
        assert len({chunk.job.id for chunk in plan.chunks}) == len(plan.chunks) <= limits.max_num_seqs
        assert [chunk.decoding for chunk in plan.chunks] == sorted((c.decoding for c in plan.chunks), reverse=True)
        written = set()
        for chunk in sorted(plan.chunks, key=lambda chunk: chunk.start):  # whoever fills a shared block starts earlier
            assert len(chunk.blocks) == -(-chunk.end // limits.block_size) * limits.num_groups
            assert all(0 <= page < limits.num_pages for page in chunk.blocks)
            so_far = self.slots[self.slot(chunk, chunk.start - 1)][1] if chunk.start else ()
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                so_far += (self.resolve(token_id),)
                for group in range(limits.num_groups):
                    slot = self.slot(chunk, position, group)
                    assert slot not in written
                    written.add(slot)
                    self.slots[slot] = (origin(chunk, group), so_far)

        if limits.num_state_slots:
            self.recur(plan)
        drawn, prompt_scores = [], {}
        for chunk in plan.chunks:
            token_ids = self.slots[self.slot(chunk, chunk.end - 1)][1]
            for group, window in enumerate(limits.windows):
                seen = range(max(chunk.start - window + 1, 0) if window else 0, chunk.end)
                slots = [self.slot(chunk, position, group) for position in seen]
                assert [self.slots[slot] for slot in slots] == [
                    (origin(chunk, group), token_ids[: i + 1]) for i in seen
                ]
                assert not chunk.decoding or (len(chunk.token_ids) == 1 and written.isdisjoint(slots[:-1]))
            assert list(token_ids[: len(chunk.job.prompt_token_ids)]) == chunk.job.prompt_token_ids[: chunk.end]
            assert chunk.end < len(chunk.job.prompt_token_ids) + chunk.job.max_tokens
            if chunk.scored:
                assert chunk.is_long == self.is_long(len(chunk.job.prompt_token_ids))
                assert chunk.start <= chunk.scored.start and chunk.scored.stop <= chunk.end
                prompt_scores[chunk.job.id] = [TokenScore(0.0, position, [], []) for position in chunk.scored]
        for chunk in plan.drawing():
            token_ids = self.slots[self.slot(chunk, chunk.end - 1)][1]
            assert chunk.is_long == self.is_long(chunk.end)
            drawn.append(self.model(token_ids))
            assert chunk.job.sampling.edits is None or tuple(map(self.resolve, chunk.history)) == token_ids
        self.drawn = dict(enumerate(drawn))
        return StepResult(drawn, {}, prompt_scores)

    def recur(self, plan):
        """Every state that is read holds exactly the job's tokens so far, and no two chunks meet in a slot."""
        written = {}
        for chunk in plan.chunks:
            token_ids, (read, last, earlier) = self.slots[self.slot(chunk, chunk.end - 1)][1], chunk.states
            assert (read == NO_STATE) == (chunk.start == 0)
            assert read == NO_STATE or self.states[read] == (origin(chunk, 0), token_ids[: chunk.start])
            assert read not in dict(earlier).values()
            assert len(dict(earlier)) == len(earlier) and set(dict(earlier)) <= set(range(len(chunk.token_ids) - 1))
            others_read = {other.states.read for other in plan.chunks if other is not chunk}
            for index, slot in (*earlier, (len(chunk.token_ids) - 1, last)):
                assert 0 <= slot < self.limits.num_state_slots
                assert slot not in written and slot not in others_read
                written[slot] = (origin(chunk, 0), token_ids[: chunk.start + index + 1])
        self.states |= written

    def slot(self, chunk, position, group=0):
        index, offset = divmod(position, self.limits.block_size)
        return chunk.blocks[index * self.limits.num_groups + group], offset

    def is_long(self, length):
        return length > (self.limits.switch_length or length)

    def resolve(self, token_id):
        return max(self.drawn[-1 - token_id], 0) if token_id < 0 else token_id


class DeviceWithHead(Device):
    """A state is the tokens up to its own. A slot of the head's cache holds those and the token after them."""

    def __init__(self, limits, model=next_token, draft_model=next_token):
        super().__init__(limits, model, None)
        self.head, self.head_slots, self.states_of_draws = draft_model, {}, {}

    def run(self, plan):
        drafts = []
        for step in plan.draft_steps:
            assert 0 < len(step.chunks) == step.num_tokens <= self.limits.for_head().max_num_seqs
            for chunk in step.chunks:
                (pending,) = chunk.token_ids
                token_ids = (*self.states_of_draws[-1 - pending], self.resolve(pending))
                assert chunk.decoding and len(token_ids) == chunk.end + 1
                assert len(chunk.blocks) == -(-chunk.end // self.limits.block_size)
                assert chunk.job.sampling.edits is None or tuple(map(self.resolve, chunk.history)) == token_ids
                self.head_slots[self.slot(chunk, chunk.start)] = origin(chunk, 0), token_ids
                self.check_head_keys(chunk, token_ids)
                draw = self.limits.max_draws + len(drafts)
                self.states_of_draws[draw], self.drawn[draw] = token_ids, self.head(token_ids)
                drafts.append(self.drawn[draw])
        assert len(drafts) == plan.num_drafts <= self.limits.max_drafts
        for chunk in plan.chunks:  # each run of drafts goes on from its own job's tokens
            if chunk.num_drafts:
                before = self.slots[self.slot(chunk, chunk.start - 1)][1]
                assert self.states_of_draws[-1 - chunk.token_ids[-1]] == (
                    *before,
                    *map(self.resolve, chunk.token_ids[:-1]),
                )
        result = self.compute(plan)
        self.follow(plan)
        return replace(result, draft_ids=drafts)

    def follow(self, plan):
        places = [(chunk, self.slot(chunk, at)) for chunk in plan.chunks for at in range(chunk.start, chunk.end)]
        for (chunk, slot), next_id in zip(places, plan.next_ids, strict=True):
            self.head_slots[slot] = origin(chunk, 0), (*self.slots[slot][1], self.resolve(next_id))
        for chunk in plan.chunks:
            self.check_head_keys(chunk, self.head_slots[self.slot(chunk, chunk.end - chunk.num_drafts - 1)][1])
        self.states_of_draws = dict(enumerate(self.slots[self.slot(each, each.end - 1)][1] for each in plan.drawing()))

    def check_head_keys(self, chunk, token_ids):
        for position in range(len(token_ids) - 1):
            assert self.head_slots[self.slot(chunk, position)] == (origin(chunk, 0), token_ids[: position + 2])


class Loop:
    def __init__(self, limits, depth=1, **models):
        self.scheduler = SpeculativeScheduler(limits) if limits.speculation else Scheduler(limits)
        self.device, self.depth = (DeviceWithHead if limits.lookahead else Device)(limits, **models), depth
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
        assert pool._holders == Counter(page for each in self.scheduler._requests.values() for page in self.held(each))
        assert sorted([*pool._holders, *pool._blank, *pool._evictable]) == list(range(pool._num_touched))
        assert {block: key for key, block in pool._block_by_hash.items()} == pool._hash_by_block
        assert pool._hash_by_block.keys().isdisjoint(pool._blank)
        running = [request.job.adapter for request in self.scheduler._running]
        assert dict(self.scheduler._adapter_slots._holders) == dict(Counter(filter(None, running)))
        if self.scheduler.limits.num_state_slots:
            self.audit_states(self.scheduler._tables)

    def audit_states(self, tables):
        assert tables._tracks.keys() == set(self.scheduler._running)
        held = Counter()
        for track in tables._tracks.values():
            held.update([*{track.own, track.source} - {NO_STATE}, *track.read, *track.spares])
            held.update(slot for _, slot in track.unpublished)
            assert tables.slots._holders[track.own] == 1 and track.own not in tables.slots._hash_by_block
        assert tables.slots._holders == held

    def held(self, request):
        """Its pages. A window may have those of a chunk, and drafts, beyond its own."""
        limits, tables = self.scheduler.limits, self.scheduler._tables
        if limits.windows == (None,) or not request.blocks:
            return request.blocks
        for kind, rows in zip(tables._kinds, tables._held[request], strict=True):
            if kind.window:
                assert (len(rows) - 2) * limits.block_size < kind.window + limits.max_num_batched_tokens - 2
        return [request.blocks[entry] for entry in tables._entries(tables._held[request])]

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


@st.composite
def windowed_scenarios(draw):
    """Often with the fewest pages that the limits allow, and sometimes with LongRoPE. No window is under 2."""
    limits, depth, actions = draw(scenarios())
    windows = [None] * draw(st.integers(0, 2)) + draw(st.lists(st.sampled_from([2, 3, 5, 8]), max_size=3))
    limits = replace(limits, windows=tuple(windows or [4]), switch_length=draw(st.sampled_from([None, None, 7, 12])))
    fewest = -(-limits.pages_for(limits.max_model_len) // limits.num_groups)
    return replace(limits, num_blocks=fewest + draw(st.sampled_from([0, 0, 2, 12]))), depth, actions


@st.composite
def recurrent_scenarios(draw):
    """Often with the fewest state slots that the limits allow."""
    limits, depth, actions = draw(scenarios() | scenarios() | windowed_scenarios())
    count = max(limits.max_num_seqs, 2) + draw(st.sampled_from([0, 1, 3, 8, 30]))
    return replace(limits, num_state_slots=count), depth, actions


def check_scenario(limits, depth, actions, **models):
    """Every job ends with the tokens that it would get alone, and no block leaks."""
    loop, updates_at_abort = Loop(limits, depth, **models), {}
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

    assert loop.scheduler.pool.num_free == limits.num_pages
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
    return loop
