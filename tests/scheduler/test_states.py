"""State slots and snapshots against a make-believe device, which checks every state that a chunk starts from."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.make_believe import POISON, Loop, check_scenario, expected_output, recurrent_scenarios
from tests.scheduler.test_speculation import by_ngrams, counting, mostly_right, speculations
from tokenmill.plan import Job, Limits

LIMITS = Limits(256, 8, max_num_batched_tokens=256, num_blocks=512, block_size=4, num_state_slots=32)
PROMPT = [0, 1, 2, 2, 1] * 10


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(recurrent_scenarios(), st.sampled_from([False, False, True]), st.none() | speculations())
def test_every_job_ends_with_the_tokens_it_would_get_alone_and_no_slot_leaks(scenario, is_pipelined, speculation):
    limits, depth, actions = scenario
    if speculation and limits.windows[0]:  # a draft model needs a group that keeps every token
        speculation = replace(speculation, ngram_sizes=(1, 3))
    limits = replace(limits, speculation=speculation, num_stages=depth if is_pipelined else 1)
    loop = check_scenario(limits, depth, actions, draft_model=mostly_right)
    assert loop.scheduler.load().cache_usage == 0


def num_computed(loop):
    return sum(plan.num_tokens for plan in loop.device.plans)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_next_turn_goes_on_from_the_reply_or_from_the_prompt(depth):
    loop = Loop(LIMITS, depth)
    loop.run(job := Job(0, PROMPT, 41))
    assert len(loop.scheduler._tables.slots._hash_by_block) == 3  # two near the prompt's end, and the reply's last
    loop.run(Job(1, [*PROMPT, *expected_output(job)[0], 5, 5], 1))
    loop.run(Job(2, PROMPT + [5] * 20, 1))
    loop.run(Job(3, PROMPT[:-4] + [6] * 20, 1))
    assert [loop.num_cached(job_id) for job_id in (1, 2, 3)] == [88, 48, 40]


@pytest.mark.parametrize("length", range(26, 31))
def test_a_reply_of_accepted_drafts_leaves_its_snapshot_too(length):
    loop, text = Loop(by_ngrams(LIMITS), model=counting), [*range(10)] * 6
    loop.run(Job(0, text[:20], length))
    loop.run(Job(1, text, 1))
    assert loop.scheduler.load().drafts.num_accepted > 15
    assert loop.num_cached(1) == (20 + length - 1) // 4 * 4


def test_choices_wait_one_step_for_their_prompt_and_hold_nobody_up():
    loop = Loop(LIMITS, depth=2)
    loop.run(*(Job(job_id, [job_id // 3, *PROMPT], 3) for job_id in range(6)))
    assert [loop.num_cached(job_id) for job_id in range(6)] == [0, 48, 48] * 2
    assert [len(plan.chunks) for plan in loop.device.plans[:2]] == [2, 6]


def test_a_shared_prefix_is_computed_twice_and_then_found():
    loop = Loop(LIMITS)
    loop.run(*(Job(job_id, PROMPT + [10 + job_id] * 30, 2) for job_id in range(5)))
    assert [loop.num_cached(job_id) for job_id in range(5)] == [0, 0, 48, 48, 48]


def test_a_long_prompt_has_snapshots_within_it(monkeypatch):
    monkeypatch.setattr("tokenmill.scheduler.states.SPACING", 16)
    loop = Loop(replace(LIMITS, max_num_batched_tokens=23))
    loop.run(Job(0, PROMPT * 2, 1))
    loop.run(Job(1, PROMPT + PROMPT[:9] + [5], 1))
    assert loop.num_cached(1) == 48


def test_a_snapshot_is_no_use_without_its_blocks():
    loop = Loop(LIMITS)
    loop.run(Job(0, PROMPT, 1))
    loop.scheduler.pool.withdraw(loop.device.plans[0].chunks[0].blocks[11:12])
    loop.run(Job(1, PROMPT, 1))
    assert loop.num_cached(1) == 40


def test_the_snapshot_that_was_used_longest_ago_goes_first():
    loop = Loop(replace(LIMITS, block_size=16, max_num_seqs=1, num_state_slots=3))
    for job_id, first in enumerate([0, 1, 0, 2, 0, 1]):
        loop.run(Job(job_id, [first] * 30, 1))
    assert [loop.num_cached(job_id) for job_id in (2, 4, 5)] == [16, 16, 0]


def test_a_preempted_job_goes_on_from_its_reply():
    loop = Loop(replace(LIMITS, max_model_len=64, num_blocks=22))
    loop.run(Job(0, [0] * 20, 27), Job(1, [1] * 20, 40))
    assert loop.scheduler.num_preemptions == 1
    assert num_computed(loop) == 46 + 59 + 44 - 16  # its last page is taken, so it is its prompt's snapshot that serves


def test_decoding_stays_in_one_slot_without_the_prefix_cache():
    loop = Loop(replace(LIMITS, prefix_caching=False))
    loop.run(Job(0, PROMPT, 20))
    assert {plan.chunks[0].states for plan in loop.device.plans[1:]} == {(0, 0, ())}


def test_a_failed_job_and_a_reset_leave_no_snapshot():
    loop = Loop(replace(LIMITS, max_num_batched_tokens=7))
    loop.run(Job(0, [*PROMPT, POISON], 4))
    assert not loop.scheduler._tables.slots._hash_by_block
    loop.run(Job(1, PROMPT, 4))
    assert loop.scheduler.reset_prefix_cache()
    assert not loop.scheduler._tables.slots._hash_by_block


def test_usage_counts_slots_where_they_are_scarcer_than_pages():
    loop = Loop(replace(LIMITS, prefix_caching=False, num_state_slots=8))
    for job_id in range(4):
        loop.scheduler.add(Job(job_id, [job_id], 9))
    loop.step()
    assert loop.scheduler.load().cache_usage == 0.5
