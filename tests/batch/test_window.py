"""What stops a job from reading ahead, with no engine."""

import asyncio
from types import SimpleNamespace

import pytest

from tokenmill.batch.window import MAX_HELD_BYTES, Window
from tokenmill.config.server_options import ServerArgs
from tokenmill.plan import Limits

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
        jobs = [SimpleNamespace(id=(index, each), prompt_token_ids=[0] * length) for each in range(num_jobs)]
        queue.submitted(SimpleNamespace(jobs=jobs))

    assert rows_let_in(submit) == expected
