"""Ten times the input takes about ten times the work. Work is counted in lines of Python that run, never in seconds."""

import random
import sys
import weakref
from array import array

import pytest
import torch

from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.plan import Chunk, Job, Limits, LogitEdits, Sampling, StepResult, pending_token
from tokenmill.runner.edits import LogitEditor
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.text.stops import StopStrings

LIMITS = Limits(64, 8, 64, 64, 4, num_adapter_slots=2)


def count_lines(work, size):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work(size)
    finally:
        sys.settrace(before)
    return count


def assert_linear(work, size):
    assert count_lines(work, 10 * size) < 16 * count_lines(work, size)


def step(scheduler):
    plan = scheduler.plan()
    scheduler.record(plan, StepResult([7] * len(plan.drawing())))


def test_jobs_that_wait_for_adapter_slots():
    def work(size):
        scheduler = Scheduler(LIMITS)
        for job_id in range(40 * size):
            scheduler.add(Job(job_id, [1], 1, adapter=b"%d" % (job_id % size)))
        while scheduler.has_work:
            step(scheduler)
            scheduler.adapters_in_use(begun=False)  # as the store asks, whenever it reads an adapter again
            scheduler.adapters_in_use(begun=True)

    assert_linear(work, 3)


@pytest.mark.parametrize("adapter", [None, b"c"])
def test_a_busy_scheduler_lets_go_of_jobs_that_are_aborted_while_they_wait(adapter):
    scheduler, aborted = Scheduler(LIMITS), weakref.WeakSet()
    for job_id in range(2 if adapter else 9):  # they hold every slot, or every seat and the head of the line
        scheduler.add(Job(job_id, [1], 20, adapter=adapter and b"%d" % job_id))
    scheduler.add(Job(9, [1], 1, adapter=adapter))
    for round_ in range(10):
        job_ids = range(10 + 50 * round_, 60 + 50 * round_)
        for job_id in job_ids:
            scheduler.add(Job(job_id, [1], 1, adapter=adapter))
            aborted.add(scheduler._requests[job_id])
        step(scheduler)
        for job_id in job_ids:
            scheduler.abort(job_id)
    assert len(aborted) <= 10


def test_stop_strings_and_the_choices_that_seek_them():
    def work(size):
        rng = random.Random(0)
        stops = ["".join(rng.choices("abcdefghijklmnop", k=12)) for _ in range(size)]
        for _ in range(size):
            matcher = StopStrings(stops, include_match=False)
            for piece in rng.choices("abcdefghijklmnop", k=5):
                matcher.feed(piece)

    assert_linear(work, 20)


@pytest.mark.parametrize("tail", [[], [pending_token(0)]])
def test_bad_words_and_the_steps_that_ban_them(tail):
    def work(size):
        words = tuple((first, 1, 2) if tail else (1, first, 2) for first in range(size))
        job = Job(0, [0], size, Sampling(edits=LogitEdits(bad_words=words)))
        editor = LogitEditor(ReferenceKernels(torch.device("cpu"), torch.float32), 3, torch.ones(1, dtype=torch.int32))
        for token_id in range(size):
            history, logits = array("i", [0, 1, token_id, *tail]), torch.zeros(1, 3)
            editor.apply(logits, [Chunk(job, 0, history, array("i"), True, True, history)])
            assert logits.tolist() == [[0, 0, -torch.inf]]

    assert_linear(work, 20)
