"""A multi-token head against a make-believe device, which checks every key and state that the head reads."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.make_believe import Loop, check_scenario, expected_output, scenarios
from tests.scheduler.test_speculation import COSTS, ROOMY, mostly_right, speculations
from tokenmill.plan import Job, Speculation

BY_HEAD = replace(ROOMY, num_state_slots=32, speculation=Speculation(4, ((1, 4),), 12, COSTS, None, by_head=True))
PROMPT = [0, 1, 2, 2, 1] * 10


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(scenarios(), speculations(), st.sampled_from([0, 8, 30]))
def test_the_head_reads_only_its_jobs_own_tokens_and_changes_none(scenario, speculation, num_state_slots):
    limits, depth, actions = scenario
    speculation = replace(speculation, ngram_sizes=None, by_head=True)
    limits = replace(limits, speculation=speculation, num_state_slots=num_state_slots)
    assert check_scenario(limits, depth, actions, draft_model=mostly_right).scheduler.load().cache_usage == 0


def test_a_head_that_is_always_right_takes_a_fifth_of_the_steps():
    loop = Loop(BY_HEAD, depth=2)
    loop.run(Job(0, PROMPT, 101))
    assert loop.scheduler.load().drafts == (20, 80, (20, 20, 20, 20))
    assert len(loop.device.plans) == 21


def test_a_block_is_found_only_with_the_token_after_it():
    loop = Loop(BY_HEAD)
    loop.run(job := Job(0, PROMPT, 39))
    loop.run(Job(1, [*PROMPT[:49], 5], 1))
    loop.run(Job(2, [*PROMPT[:48], 5, 5], 1))
    loop.run(Job(3, [*PROMPT, *expected_output(job)[0], 5], 1))
    assert [loop.num_cached(job_id) for job_id in (1, 2, 3)] == [48, 40, 88]
