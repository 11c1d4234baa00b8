"""Plans arrive in a rank as they left the scheduler."""

from dataclasses import replace

from hypothesis import given, settings

from tests.scheduler.make_believe import Loop, recurrent_scenarios, scenarios, windowed_scenarios
from tokenmill import link
from tokenmill.core.ranks import messages, plans
from tokenmill.plan import Job, Limits


def crossed(sent):
    flattener, expander, inbox = plans.Flattener(), plans.Expander(), link.Inbox(messages.Order)
    for plan in sent:
        inbox.feed(link.frame(messages.Run(0, flattener.flatten(plan))))
    return [replace(expander.expand(order.plan), draft_steps=()) for order in inbox], expander


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(scenarios() | windowed_scenarios() | recurrent_scenarios())
def test_a_plan_crosses_whole(scenario):
    limits, depth, actions = scenario
    loop = Loop(limits, depth)
    loop.run(*(action for action in actions if isinstance(action, Job)))
    assert crossed(loop.device.plans)[0] == loop.device.plans


def test_ranks_forget_old_jobs_and_take_a_reused_id_for_a_new_one():
    loop = Loop(Limits(max_model_len=32, max_num_seqs=4, max_num_batched_tokens=64, num_blocks=32, block_size=4))
    for number in range(10 * plans.PLANS_REMEMBERED):
        loop.run(Job(number // 2, [number % 3, 1], 1))
    arrived, expander = crossed(loop.device.plans)
    assert arrived == loop.device.plans
    assert len(expander._jobs) <= plans.PLANS_REMEMBERED
