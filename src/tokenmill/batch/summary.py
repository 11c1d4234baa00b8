"""The progress bar of a job, and its last words."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.api.observer import JobProgress, Observer
from tokenmill.api.remote import RemoteEngine
from tokenmill.batch.results import Kept, Line
from tokenmill.logs import logger, progress_bar

_FAILURES_SHOWN = 5  # at once, so that a fault of every row is seen before the job has run its course


class Summary(Observer):
    def __init__(self, num_rows: int, kept: Kept) -> None:
        self._num_rows = num_rows
        self._kept = kept
        self._num_failed = self._num_prompt_tokens = self._num_output_tokens = 0
        self._seconds = 0.0

    @contextmanager
    def following(self, engine: RemoteEngine) -> Iterator[None]:
        """Around the answering of the rows that are left."""
        for replica in engine.replicas:
            replica.observers.append(self)
        start, num_left = time.perf_counter(), self._num_rows - self._kept.num_rows
        with progress_bar(total=num_left, description="Running batch", unit="row") as self._bar:
            yield
        self._seconds = time.perf_counter() - start

    def finished(self, progress: JobProgress, now: float) -> None:
        if progress.choice.index == 0:
            self._num_prompt_tokens += len(progress.job.prompt_token_ids)
        self._num_output_tokens += len(progress.choice.token_ids)

    def answered(self, line: Line) -> None:
        if line.failure is not None:
            self._num_failed += 1
            if self._num_failed <= _FAILURES_SHOWN:
                logger.warning("%s", line.failure)
            self._bar.set_postfix_str(f"{self._num_failed} failed", refresh=False)
        self._bar.update(1)

    def report(self) -> None:
        seconds, kept = self._seconds, self._kept
        num_failed = self._num_failed + kept.num_failed
        words = f"Done: {self._num_rows} rows, {self._num_rows - num_failed} answered and {num_failed} failed."
        if kept.num_rows:
            words += f" {kept.num_rows} were kept from an earlier run."
        if self._num_prompt_tokens:
            rate = (self._num_output_tokens or self._num_prompt_tokens) / seconds
            words += f" {self._num_prompt_tokens} tokens in and {self._num_output_tokens} out took {seconds:.3f} s"
            words += f" ({rate:.0f} tokens/s {'out' if self._num_output_tokens else 'in'})."
        logger.info("%s", words)
        if num_failed:
            logger.warning('%d of %d rows failed. In the output, their "error" says why.', num_failed, self._num_rows)
        elif not self._num_rows:
            logger.warning("The input has no rows, so the output is empty.")
