"""Beam search on the make-believe device, which checks every key and state that a beam reads."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.beams import plain_search
from tests.scheduler import make_believe
from tests.scheduler.make_believe import POISON, expected_output, recurrent_scenarios, scenarios, windowed_scenarios
from tests.scheduler.test_speculation import speculations
from tokenmill.plan import Beams, Job, Limits, TokenScore
from tokenmill.scheduler.beams.scheduler import BeamScheduler

VOCAB_SIZE = 7
ROOMY = Limits(max_model_len=128, max_num_seqs=8, max_num_batched_tokens=64, num_blocks=200, block_size=4)
PROMPT = [1, 2, 0] * 14


def logprobs_after(token_ids):
    rng = random.Random(bytes(token_ids))
    return [-3 * rng.random() for _ in range(VOCAB_SIZE)]


class Loop(make_believe.Loop):
    """Its device also makes copies and gives logprobs."""

    def __init__(self, limits, depth=1):
        super().__init__(limits, depth)
        if not limits.speculation:
            self.scheduler = BeamScheduler(limits)
        device, compute = self.device, self.device.compute
        device.compute = lambda plan: self.scored(plan, compute(self.copied(plan)))
        if limits.lookahead:  # the head never drafts for a beam
            check = device.check_head_keys
            device.check_head_keys = lambda chunk, token_ids: chunk.job.id < 0 or check(chunk, token_ids)

    def copied(self, plan):
        device, (pages, state_slots) = self.device, plan.copies or ((), ())
        for pairs in (pages, state_slots):
            assert all(source not in dict(map(reversed, pairs[:at])) for at, (source, _) in enumerate(pairs))
        for source, target in pages:
            for offset in range(device.limits.block_size):
                device.slots[target, offset] = device.slots.get((source, offset))
        for source, target in state_slots:
            device.states[target] = device.states[source]
        return plan

    def scored(self, plan, result):
        for chunk in plan.drawing():
            if (count := chunk.job.sampling.logprobs) is not None:
                logprobs = logprobs_after(self.device.slots[self.device.slot(chunk, chunk.end - 1)][1])
                top = sorted(range(VOCAB_SIZE), key=lambda token: -logprobs[token])[:count]
                result.scores[chunk.job.id] = [TokenScore(0.0, 1, top, [logprobs[token] for token in top])]
        return result

    def results(self, jobs):
        updates = [update for job in jobs for update in self.updates if update.job_id == job.id]
        return [(update.token_ids, sum(score.logprob for score in update.scores)) for update in updates]


def searching(job, width, count=None, **rules):
    """The jobs of a search that is otherwise like this one."""
    job_ids = tuple(job.id + 100 * place for place in range(count or width))
    sampling = replace(job.sampling, edits=None)
    return [replace(job, id=each, sampling=sampling, beams=Beams(job_ids, width, **rules)) for each in job_ids]


def expected_results(jobs):
    job, (_, width, length_penalty, _) = jobs[0], jobs[0].beams
    rules = (width, job.max_tokens, job.stop_token_ids, length_penalty)
    found = plain_search(lambda sequences: map(logprobs_after, sequences), job.prompt_token_ids, *rules)
    return [(tokens, pytest.approx(logprob)) for tokens, logprob in found[: len(jobs)]]


@st.composite
def drafting_scenarios(draw):
    (limits, depth, actions), speculation = draw(scenarios()), draw(speculations())
    if draw(st.booleans()):
        speculation = replace(speculation, ngram_sizes=None, by_head=True)
    num_state_slots = draw(st.sampled_from([0, 8, 30])) if speculation.by_head else 0
    return replace(limits, speculation=speculation, num_state_slots=num_state_slots), depth, actions


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(scenarios() | windowed_scenarios() | recurrent_scenarios() | drafting_scenarios(), st.randoms())
def test_searches_and_other_jobs_end_as_they_would_alone_and_nothing_leaks(scenario, rng):
    limits, depth, actions = scenario
    loop, requests = Loop(limits, depth), {}
    for action in actions:
        if isinstance(action, Job):
            width, penalty = rng.choice([3, 2, 0, 1, 5]), rng.choice([1.0, 0.0, 2.0, -1.0])
            jobs = searching(action, width, rng.randint(1, width), length_penalty=penalty) if width else [action]
            requests[action.id] = jobs
            for job in jobs:
                loop.scheduler.add(job)
        elif action == "step":
            loop.step()
        elif action == "reset":
            loop.scheduler.reset_prefix_cache()
        else:
            for job in requests.pop(action, ()):
                loop.scheduler.abort(job.id)
    loop.drain()

    assert loop.scheduler.load().cache_usage == 0 and not loop.scheduler._party_of
    for job, *others in requests.values():
        own = [update for update in loop.updates if update.job_id == job.id]
        if job.beams is None:
            assert ([token for each in own for token in each.token_ids], own[-1].finish_reason) == expected_output(job)
        elif POISON in job.prompt_token_ids:
            assert [update.finish_reason for update in own] == ["error"]
        else:
            assert loop.results([job, *others]) == expected_results([job, *others])
            if job.sampling.prompt_logprobs is not None:
                assert len(own[0].prompt_scores) == len(job.prompt_token_ids) - 1


@pytest.mark.parametrize("changes", [{}, {"prefix_caching": False}, {"windows": (None, 9)}, {"num_state_slots": 8}])
def test_beams_share_their_blocks_and_each_step_of_one_is_one_token(changes):
    limits = replace(ROOMY, **changes)
    loop, jobs, most_held = Loop(limits, depth=2), searching(Job(0, PROMPT, 30), 6), 0
    for job in jobs:
        loop.scheduler.add(job)
    while loop.scheduler.has_work:
        loop.step()
        most_held = max(most_held, limits.num_pages - loop.scheduler.pool.num_free)
    assert loop.results(jobs) == expected_results(jobs)
    assert [plan.num_tokens for plan in loop.device.plans] == [len(PROMPT)] + [6] * 29
    assert all(chunk.decoding for plan in loop.device.plans[1:] for chunk in plan.chunks)
    assert most_held < 6 * limits.pages_for(len(PROMPT) + 30) / 2


def test_searches_wait_for_seats_rather_than_compute_anything_twice():
    loop = Loop(replace(ROOMY, prefix_caching=False))
    loop.run(*(job for index in range(5) for job in searching(Job(index, [index] * 6, 10), 3)))
    assert sum(plan.num_tokens for plan in loop.device.plans) == 5 * (6 + 3 * 9)
    assert max(len(plan.chunks) for plan in loop.device.plans) == 6


def test_a_search_ends_once_its_results_are_certain_or_sooner_if_asked():
    job, num_steps = Job(0, PROMPT, 80, stop_token_ids=frozenset([3])), {}
    for stops_early in (True, False):
        loop, jobs = Loop(ROOMY), searching(job, 3, length_penalty=2.0, stops_early=stops_early)
        loop.run(*jobs)
        num_steps[stops_early] = len(loop.device.plans)
        assert [update.finish_reason for update in loop.updates] == ["stop"] * 3
    assert loop.results(jobs) == expected_results(jobs)
    assert num_steps[True] < num_steps[False] < 80


@pytest.mark.parametrize("depth", [1, 2])
def test_a_search_that_lacks_a_beam_gives_up_a_claimed_slot_though_the_engine_is_never_idle(depth):
    loop = Loop(replace(ROOMY, max_num_seqs=3, num_adapter_slots=1), depth)
    search = searching(Job(0, PROMPT, 30, priority=1, adapter=b"a"), 2)
    for job in [*search, Job(1, [1], 120)]:
        loop.scheduler.add(job)
    for _ in range(5):
        loop.step()
    loop.scheduler._preempt(loop.scheduler._running[-1])  # a beam that goes on, as for want of blocks
    loop.run(Job(2, [2], 2, adapter=b"b"))
    assert loop.finish_order() == [2, 0, 100, 1]
    assert loop.results(search) == expected_results(search)


def test_a_search_whose_adapter_fails_ends_every_result():
    loop = Loop(replace(ROOMY, num_adapter_slots=1))
    for job in searching(Job(0, PROMPT, 30, adapter=b"a"), 3):
        loop.scheduler.add(job)
    loop.step()
    loop.step()
    updates = loop.scheduler.fail_adapter(b"a", "gone")
    assert [(update.job_id, update.error) for update in updates] == [(0, "gone"), (100, "gone"), (200, "gone")]
    assert not loop.scheduler.has_work and loop.scheduler.pool.usage == 0
