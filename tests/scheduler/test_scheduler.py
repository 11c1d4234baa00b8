"""The scheduler against a make-believe device."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.make_believe import POISON, Loop, check_scenario, expected_output, scenarios
from tokenmill.plan import Job, Limits
from tokenmill.scheduler.scheduler import Scheduler


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(scenarios())
def test_every_job_ends_with_the_tokens_it_would_get_alone_and_no_block_leaks(scenario):
    check_scenario(*scenario)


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
