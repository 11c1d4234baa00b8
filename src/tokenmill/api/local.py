"""An engine in this process, and the loop that runs requests on it."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from tokenmill.api.adapters import AdapterCatalogue, LoadedAdapter
from tokenmill.api.failures import Failures
from tokenmill.api.intake import Intake, Request
from tokenmill.api.interrupts import interrupt_deferred
from tokenmill.api.pooling.intake import PoolingIntake
from tokenmill.api.reply import Reply
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.lora_request import LoRARequest
from tokenmill.plan import DraftCounts, Job, Update
from tokenmill.text.chat import engine_templates
from tokenmill.text.tokenizer import Tokenizer

_STEPS_IN_HAND = 2  # of pooling jobs: as many as may be in flight, so that each is full


class LocalEngine:
    """Not safe for several threads. It holds no reference cycle, so its memory returns as soon as it is dropped."""

    def __init__(self, args: EngineArgs) -> None:
        self.config = resolve(args)
        self.tokenizer = Tokenizer(self.config.tokenizer_folder) if self.config.tokenizer_folder else None
        self.chat_templates = engine_templates(self.tokenizer, args.chat_template) if self.tokenizer else {}

        # This imports torch, so the faults above are reported without that wait. Interrupted, that import may swallow
        # the Ctrl-C, and leaves torch and NumPy unusable until Python restarts.
        with interrupt_deferred():
            from tokenmill.core.engine import Engine, starter

            starter(args)

        self._engine = Engine(self.config, self.tokenizer)
        weakref.finalize(self, self._engine.close)
        self.max_model_len: int = self._engine.max_model_len
        self.intake = Intake(self.config, self.tokenizer, self.max_model_len)
        self.pooling = PoolingIntake(self.config, self.tokenizer, self.max_model_len)
        self._catalogue = AdapterCatalogue(self.config.args)
        self._may_hold_jobs = False  # stays set if a second Ctrl-C cuts the clean-up short

    def run(self, requests: Sequence[Request], report: Callable[[Reply], None], *, streaming: bool = False) -> None:
        """Runs the requests to their end. `report` hears of each as it finishes, or if `streaming` as it grows."""
        self._leaving_no_jobs(partial(self._run, requests, report, streaming))

    def pool(self, batches: Iterator[list[Job]], report: Callable[[list[tuple[Job, Update]]], None]) -> None:
        """Runs pooling jobs, taking batches as they are needed. `report` hears of those that each step finishes."""
        with _collector_paused() if self._engine.device == "cuda" else nullcontext():
            self._leaving_no_jobs(partial(self._pool, batches, report))

    def load_adapters(self, lora_requests: Sequence[object]) -> list[LoadedAdapter | None]:
        return self._catalogue.load_each(lora_requests, self._load_adapter)

    def reset_prefix_cache(self) -> bool:
        self._drop_leftovers()
        return self._engine.reset_prefix_cache()

    def draft_counts(self) -> list[DraftCounts | None]:
        """For each replica."""
        return [self._engine.scheduler.load().drafts]

    def _load_adapter(self, request: LoRARequest) -> bytes:
        if (digest := self._catalogue.current_digest(request)) is None:
            sighting = self._catalogue.locate(request)
            digest = self._engine.load_adapter(sighting.files)
            self._catalogue.note(request, sighting, digest)
        return digest

    def _run(self, requests: Sequence[Request], report: Callable[[Reply], None], streaming: bool) -> None:
        engine = self._engine
        reply_of_job: dict[int, Reply] = {}
        for request in requests:
            reply = Reply(request, self.tokenizer)
            for job in request.jobs:
                reply_of_job[job.id] = reply
                engine.add(job)

        failures = Failures()
        while engine.has_work:
            for update in engine.step():
                if update.job_id not in reply_of_job:  # drawn in the same step as a stop string, but after it
                    continue
                reply = reply_of_job[update.job_id]
                if reply.record(update).finish_reason is not None:
                    del reply_of_job[update.job_id]
                    if update.finish_reason is None:
                        engine.abort(update.job_id)
                    failures.note(reply)
                if streaming or reply.finished:
                    report(reply)
        failures.warn(len(requests))

    def _pool(self, batches: Iterator[list[Job]], report: Callable[[list[tuple[Job, Update]]], None]) -> None:
        engine, limits = self._engine, self._engine.scheduler.limits
        jobs: dict[int, Job] = {}
        num_tokens = 0

        def is_well_fed() -> bool:
            steps = max(len(jobs) / limits.max_num_seqs, num_tokens / limits.max_num_batched_tokens)
            return steps >= _STEPS_IN_HAND

        while True:
            while not is_well_fed() and (batch := next(batches, None)) is not None:
                for job in batch:
                    jobs[job.id] = job
                    num_tokens += len(job.prompt_token_ids)
                    engine.add(job)
            if not engine.has_work:
                return
            finished = [(jobs.pop(update.job_id), update) for update in engine.step()]
            num_tokens -= sum([len(job.prompt_token_ids) for job, _ in finished])
            report(finished)

    def _leaving_no_jobs(self, work: Callable[[], None]) -> None:
        self._drop_leftovers()
        self._may_hold_jobs = True
        try:
            work()
            self._may_hold_jobs = False
        finally:
            self._drop_leftovers()

    def _drop_leftovers(self) -> None:
        if self._may_hold_jobs:
            self._engine.reset()
            self._may_hold_jobs = False


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A card outruns its host, which would spend half its time searching the results for cycles. They have none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
