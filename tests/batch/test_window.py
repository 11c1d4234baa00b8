"""What stops a job from reading ahead, with no engine."""

import asyncio
from types import SimpleNamespace

import pytest

from tokenmill.batch.window import MAX_HELD_BYTES, Window
from tokenmill.config.server_options import ServerArgs
from tokenmill.plan import Beams, Job, Limits

MIB = 2**20


def rows_let_in(handle):
    """While the first row is never answered, so that none is written."""

    async def count():
        replica = SimpleNamespace(observers=[], limits=Limits(4096, 100, 1000, 1, 16))
        engine = SimpleNamespace(replicas=[replica], num_jobs=0, num_prompt_tokens=0)
        window = Window(SimpleNamespace(engine=engine, args=ServerArgs()))
        for index in range(10_000):
            room = asyncio.create_task(window.room())
            await asyncio.sleep(0)
            if not room.done():
                return index
            handle(window, replica.observers[0], index)

    return asyncio.run(count())


def test_results_behind_a_slow_row_are_bounded_by_their_bytes():
    def answer(window, queue, index):
        window.enter(100)
        window.prepared(100)
        if index:
            window.answered(100, MIB)

    assert rows_let_in(answer) == MAX_HELD_BYTES // MIB + 1


@pytest.mark.parametrize(("size", "expected"), [(100, 32), (8 * MIB, 4)])
def test_few_rows_are_tokenized_at_once(size, expected):
    assert rows_let_in(lambda window, queue, index: window.enter(size)) == expected


@pytest.mark.parametrize(("num_jobs", "length", "expected"), [(1, 1, 300), (10, 1, 30), (1, 400, 40), (1, 4000, 16)])
def test_the_engine_gets_a_few_steps_of_work(num_jobs, length, expected):
    def submit(window, queue, index):
        window.enter(100)
        window.prepared(100)
        jobs = [Job(index * num_jobs + each, [0] * length, 1) for each in range(num_jobs)]
        queue.submitted(SimpleNamespace(jobs=jobs))

    assert rows_let_in(submit) == expected


def test_searches_fill_the_seats_however_long_their_prompts():
    """The engine says nothing of one until it ends."""

    def submit(window, queue, index):
        window.enter(100)
        window.prepared(100)
        beams = Beams(tuple(range(4 * index, 4 * index + 4)), width=4)
        queue.submitted(SimpleNamespace(jobs=[Job(each, [0] * 1000, 1, beams=beams) for each in beams.job_ids]))

    assert rows_let_in(submit) == 75
