"""Tokenizes the next batches while the engine works on the last. The tokenizer needs no interpreter meanwhile."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from tokenmill.plan import Job

_BATCHES_AHEAD = 3


def made_ahead(batches: Iterator[list[Job]], num_jobs: int) -> Generator[list[Job], None, None]:
    """Close it to end its thread. A call of one batch starts none."""
    first = next(batches, [])
    if len(first) >= num_jobs:
        yield first
        return
    thread = ThreadPoolExecutor(1, "tokenmill-tokenizer")
    try:
        coming = deque(thread.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))
        yield first
        while (batch := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, batches, None))
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
