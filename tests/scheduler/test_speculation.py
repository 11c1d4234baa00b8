"""Drafts against a make-believe device: what comes out, and how much is verified to get it."""

import random
import zlib
from array import array
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.make_believe import VOCAB_SIZE, Loop, check_scenario, next_token, scenarios
from tokenmill.plan import NO_TOKEN, Job, Limits, Speculation, StepCosts
from tokenmill.scheduler.speculation.ngram import SURE_MATCH, NgramIndex

FREE = StepCosts(cheap_tokens=100, cheap_token=0, dear_token=0)
COSTS = StepCosts(cheap_tokens=6, cheap_token=0.07, dear_token=0.2, verifying=0.01)
ROOMY = Limits(max_model_len=512, max_num_seqs=8, max_num_batched_tokens=512, num_blocks=256, block_size=4)


def by_ngrams(limits=ROOMY, costs=COSTS, lengths=((1, 4),)):
    return replace(limits, speculation=Speculation(4, lengths, 12, costs, (2, 4)))


def by_model(limits=ROOMY, context=512):
    return replace(limits, speculation=Speculation(4, ((1, 4),), 12, COSTS._replace(draft_step=0.2), None, context))


def mostly_right(token_ids):
    return {0: (next_token(token_ids) + 1) % VOCAB_SIZE, 1: NO_TOKEN}.get(
        zlib.adler32(bytes(token_ids)) % 7, next_token(token_ids)
    )


def counting(token_ids):
    return (token_ids[-1] + 1) % 10


def never_repeating(token_ids):
    return len(token_ids)


@st.composite
def speculations(draw):
    length, sizes = draw(st.integers(1, 6)), draw(st.sampled_from([None, None, (1, 3), (2, 2)]))
    return Speculation(
        length, ((1, length),), draw(st.integers(1, 12)), FREE, sizes, draw(st.sampled_from([24, 24, 9]))
    )


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(scenarios(), speculations())
def test_every_job_ends_with_the_tokens_it_would_get_without_drafts(scenario, speculation):
    limits, depth, actions = scenario
    check_scenario(replace(limits, speculation=speculation), depth, actions, draft_model=mostly_right)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 20), st.integers(1, 4), st.integers(0, 5))
def test_the_index_finds_what_a_search_would(sequence, num_first, shortest, more):
    def matching(distance):
        pairs = zip(reversed(token_ids), reversed(token_ids[:-distance]), strict=False)
        return next((count for count, (a, b) in enumerate(pairs) if a != b), len(token_ids) - distance)

    token_ids = array("i", sequence[:num_first])
    index = NgramIndex(token_ids, shortest, shortest + more)
    for token_id in [*sequence[num_first:], 0]:
        distance, length = index.match()
        longest = max(map(matching, range(1, len(token_ids))), default=0)
        if longest < shortest:
            assert (distance, length) == (0, 0)
        else:
            assert length == min(matching(distance), SURE_MATCH) >= shortest
            assert length >= shortest + more if longest >= shortest + more else length > longest / 2
        token_ids.append(token_id)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_text_that_repeats_takes_a_fifth_of_the_steps(depth):
    loop = Loop(by_ngrams(), depth, model=counting)
    loop.run(Job(0, [*range(10), *range(10)], 201))
    assert len(loop.device.plans) == 41
    assert loop.scheduler.load().drafts == (40, 160, (40, 40, 40, 40))


def test_plans_overlap_until_one_has_drafts_and_then_the_batch_waits_as_one():
    loop = Loop(by_ngrams(), 2, model=lambda ids: counting(ids) if ids[0] == 0 else never_repeating(ids))
    loop.scheduler.add(Job(0, [100], 40))
    for _ in range(5):
        loop.step()
        assert len(loop.in_flight) == 1
    loop.run(Job(1, [*range(10), 0, 1], 60))
    with_job_1 = [plan for plan in loop.device.plans if any(chunk.job.id == 1 for chunk in plan.chunks)]
    assert len(with_job_1) < 20
    assert all(len(plan.chunks) == 2 for plan in with_job_1)


def test_drafts_that_are_always_rejected_dwindle_to_rare_probes():
    loop = Loop(by_model(), model=counting, draft_model=lambda _: 11)
    loop.run(Job(0, [0] * 8, 400))
    assert loop.scheduler.load().drafts.num_tokens < 30
    assert len(loop.device.draft.plans) < 30


def test_a_probe_ends_the_back_off_once_drafts_are_good():
    loop = Loop(by_model(), model=counting, draft_model=lambda ids: 11 if len(ids) < 100 else counting(ids))
    loop.run(Job(0, [0], 400))
    assert len(loop.device.plans) < 240
    assert loop.device.plans[-2].num_drafts == 4


def test_short_matches_that_fail_do_not_hold_back_a_long_one():
    noise = random.Random(0).choices(range(6), k=200)
    text = [*range(10, 110), *noise, *range(10, 110)]
    loop = Loop(by_ngrams(), model=lambda ids: text[len(ids)])
    loop.run(Job(0, text[:100], 300))
    in_noise = [plan for plan in loop.device.plans if plan.chunks[0].start < 300]
    assert sum(plan.num_drafts for plan in in_noise) < 100
    assert len(loop.device.plans) - len(in_noise) < 30


@pytest.mark.parametrize(
    ("limits", "batch_size", "most"),
    [
        (by_ngrams(), 1, 4),
        (by_ngrams(), 6, 0),
        (by_ngrams(costs=FREE), 6, 2),  # twelve for the step
        (by_ngrams(costs=FREE, lengths=((1, 4), (2, 1), (4, 0))), 3, 1),
        (by_ngrams(costs=FREE, lengths=((1, 4), (2, 1), (4, 0))), 4, 0),
    ],
)
def test_a_larger_batch_gets_fewer_drafts(limits, batch_size, most):
    loop = Loop(limits, model=counting)
    loop.run(*(Job(job_id, [*range(10), *range(10)], 20) for job_id in range(batch_size)))
    whole = [plan for plan in loop.device.plans if len(plan.chunks) == batch_size]
    assert max(chunk.num_drafts for plan in whole for chunk in plan.chunks) == most


def test_an_error_among_the_drafts_follows_the_tokens_before_it():
    loop = Loop(by_ngrams(), model=lambda ids: counting(ids) if len(ids) < 23 else NO_TOKEN)
    loop.run(Job(0, [*range(10), *range(10)], 20))
    assert [update[1:3] for update in loop.updates] == [([0], None), ([1, 2], None), ([], "error")]


def test_drafts_take_only_free_blocks():
    loop = Loop(by_ngrams(replace(ROOMY, max_model_len=16, num_blocks=7), FREE), model=lambda ids: len(ids) % 3)
    loop.run(Job(0, [0, 1, 2] * 2, 10), Job(1, [1, 1, 1], 10))
    assert loop.scheduler.load().drafts.num_accepted > 0
    assert loop.scheduler.num_preemptions == 0


def test_a_draft_model_reads_a_shared_prefix_once_and_only_for_those_it_can_help():
    loop, prompt = Loop(by_model()), [0, 1, 2] * 100
    loop.run(Job(0, prompt, 4))
    assert loop.device.draft.plans == []
    loop.run(Job(1, prompt, 30), Job(2, prompt, 30))
    loop.run(Job(3, prompt, 30))
    assert 300 < sum(plan.num_tokens for plan in loop.device.draft.plans) < 400
