"""Pooling jobs as requests, which is what an engine in another process takes, and what observers follow."""

import time
from collections.abc import Iterable

from tokenmill.api.intake import Request
from tokenmill.api.reply import Reply
from tokenmill.params import SamplingParams
from tokenmill.plan import Job, Update

_NOTHING_DRAWN = SamplingParams(temperature=0, max_tokens=1, detokenize=False)


def as_requests(batches: Iterable[list[Job]]) -> list[Request]:
    """This is where the batches are tokenized and checked, so an event loop gives it to a thread."""
    now = time.time()
    return [Request(str(job.id), None, _NOTHING_DRAWN, [job], now) for batch in batches for job in batch]


def result_of(reply: Reply) -> tuple[Job, Update]:
    """Once it has finished."""
    assert reply.last_update is not None
    return reply.request.jobs[0], reply.last_update
