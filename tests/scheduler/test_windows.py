"""Windows and LongRoPE's switch against a make-believe device, which checks every key that a chunk can see."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.make_believe import POISON, Loop, check_scenario, expected_output, windowed_scenarios
from tests.scheduler.test_speculation import mostly_right, speculations
from tokenmill.core.cache_groups import grouped
from tokenmill.plan import Job, Limits


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(windowed_scenarios(), st.sampled_from([False, False, True]), st.none() | speculations())
def test_every_job_ends_with_the_tokens_it_would_get_alone_and_no_page_leaks(scenario, is_pipelined, speculation):
    limits, depth, actions = scenario
    if speculation and limits.windows[0]:  # a draft model needs a group that keeps every token
        speculation = replace(speculation, ngram_sizes=(1, 3))
    limits = replace(limits, speculation=speculation, num_stages=depth if is_pipelined else 1)
    check_scenario(limits, depth, actions, draft_model=mostly_right)


MIXED = Limits(128, 4, max_num_batched_tokens=16, num_blocks=64, block_size=4, windows=(None, 8, 8))
PROMPT = [0, 1, 2, 2, 1] * 13  # 16 blocks and a token


def num_held(loop):
    return loop.scheduler.limits.num_pages - loop.scheduler.pool.num_free


def test_windows_take_a_prompt_chunk_by_chunk_and_then_hold_only_what_they_see():
    loop, counts = Loop(MIXED), []
    loop.scheduler.add(Job(0, PROMPT[:64], 20))
    for _ in range(22):
        loop.step()
        counts.append((num_held(loop) - len(loop.scheduler._running[0].blocks) // 3) // 2)
    assert counts[:4] == [4, 6, 6, 6]
    assert counts[4:] == ([3, 3, 3, 2] * 5)[:18]


@pytest.mark.parametrize("windows", [(8,), (None, 8, 8, 8, 8, 8)])
def test_a_context_runs_in_a_cache_that_could_not_hold_all_its_layers(windows):
    loop = Loop(replace(MIXED, num_blocks=12, windows=windows), depth=2)
    loop.run(job := Job(0, PROMPT, 63))
    assert [token for update in loop.updates for token in update.token_ids] == expected_output(job)[0]
    assert loop.scheduler.num_preemptions == 0


def test_only_a_prompt_that_fits_no_other_way_is_cut_finer_than_the_budget():
    loop = Loop(replace(MIXED, max_num_batched_tokens=128, num_blocks=13))
    loop.run(Job(0, [2] * 52, 1))
    loop.run(Job(1, PROMPT, 1))
    assert [plan.num_tokens for plan in loop.device.plans] == [52, 34, 31]


def test_pages_behind_a_window_are_found_until_they_are_evicted():
    loop = Loop(MIXED)
    loop.run(Job(0, PROMPT, 2))
    loop.run(Job(1, PROMPT[:21], 1))
    assert loop.num_cached(1) == 20


@pytest.mark.parametrize(
    ("evicted", "num_blocks"),
    [
        ([(1, row) for row in range(14)], 16),  # all but its last window
        ([(2, 14)], 14),
        ([(2, 14), (1, 12), (2, 11)], 11),
        ([(0, 9)], 9),
        ([(0, 9), (1, 7)], 7),
        ([(1, row) for row in range(0, 16, 2)], 0),
    ],
)
def test_a_hit_is_the_longest_that_every_group_accepts(evicted, num_blocks):
    loop = Loop(MIXED)
    loop.run(Job(0, PROMPT, 1))
    table = loop.device.plans[-1].chunks[0].blocks
    loop.scheduler.pool.withdraw(table[3 * row + group] for group, row in evicted)
    loop.run(Job(1, PROMPT, 1))
    assert loop.num_cached(1) == 4 * num_blocks


def test_a_failed_job_leaves_nothing_behind_its_window():
    loop = Loop(replace(MIXED, windows=(8,)))
    loop.run(Job(0, [*PROMPT, POISON], 4))
    loop.run(Job(1, PROMPT[:21], 1))
    assert loop.num_cached(1) == 0


def test_a_job_that_turns_long_is_computed_again_and_shares_only_with_long_ones():
    loop = Loop(replace(MIXED, windows=(None,), switch_length=20), depth=2)
    loop.run(Job(0, PROMPT[:18], 6))
    assert sum(plan.num_tokens for plan in loop.device.plans) == 20 + 23
    assert loop.scheduler.num_preemptions == 0
    loop.run(Job(1, PROMPT[:30], 1))
    loop.run(Job(2, [1] * 30, 1))
    loop.run(Job(3, [1] * 20, 1))
    assert [loop.num_cached(job_id) for job_id in (1, 3)] == [16, 0]


def gemma(num_layers):
    return [None if layer % 6 == 5 else 1024 for layer in range(num_layers)]


LONG = Limits(2**17, 256, 8192, 4096, 64)


@pytest.mark.parametrize(
    ("windows", "num_full", "num_windowed", "size"),
    [
        ([4096] * 32, 0, 1, 32),
        ([128, None] * 12, 1, 1, 12),
        (gemma(26), 1, 6, 4),
        (gemma(34), 1, 6, 5),
        (gemma(48), 1, 5, 8),
        (gemma(62), 2, 11, 5),
        ([None] * 21 + [4096] * 7, 3, 1, 7),
    ],
)
def test_real_models_have_few_groups_and_waste_little(windows, num_full, num_windowed, size):
    limits = grouped(LONG, windows, with_draft_model=False)
    assert [limits.windows[group] for group in limits.layer_groups] == windows
    assert limits.windows == (None,) * num_full + (max(filter(None, windows)),) * num_windowed
    assert max(map(limits.layer_groups.count, range(limits.num_groups))) == size


@pytest.mark.parametrize(
    ("period", "num_owners", "num_layers", "widths", "layout"),
    [
        (6, 30, 30, (4 * 256, 4 * 512), {(None, 1): 1, (1024, 2): 3}),  # transformers' default
        (5, 15, 35, (256, 512), {(None, 1): 1, (1024, 2): 2}),  # E2B
        (6, 30, 30, (8 * 256, 2 * 512), {(None, 2): 1, (1024, 1): 9}),  # 26B-A4B
        (6, 60, 60, (16 * 256, 4 * 512), {(None, 2): 1, (1024, 1): 10}),  # 31B
    ],
)
def test_a_group_of_narrow_layers_has_more_of_them(period, num_owners, num_layers, widths, layout):
    windows = [None if layer % period == period - 1 else 1024 for layer in range(num_layers)]
    owners = [layer if layer < num_owners else num_owners - 1 - bool(each) for layer, each in enumerate(windows)]
    widths = [widths[each is None] * (layer < num_owners) for layer, each in enumerate(windows)]
    limits = grouped(LONG, windows, with_draft_model=False, widths=widths, owners=owners)
    assert Counter(zip(limits.windows, limits.strides, strict=True)) == layout
    assert [limits.windows[group] for group in limits.layer_groups] == windows
    assert [limits.layer_groups[owner] for owner in owners] == list(limits.layer_groups)


def test_windows_that_could_free_nothing_leave_one_table():
    assert grouped(LONG, [None, 2**17] * 4, with_draft_model=False) == LONG
    assert grouped(LONG, [4096] * 32, with_draft_model=True) == LONG
