"""An engine in this process, and the loop that runs requests on it."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from tokenmill import upkeep
from tokenmill.api.adapters import AdapterCatalogue, LoadedAdapter
from tokenmill.api.failures import Failures
from tokenmill.api.intake import Intake, Request
from tokenmill.api.interrupts import interrupt_deferred
from tokenmill.api.pooling.intake import PoolingIntake
from tokenmill.api.reply import Reply
from tokenmill.api.stepping import StepOutput, is_incremental, take_outputs
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ValidationError
from tokenmill.lora_request import LoRARequest
from tokenmill.plan import DraftCounts, Job, Limits, Update
from tokenmill.text.chat import engine_templates
from tokenmill.text.tokenizer import Tokenizer

_STEPS_IN_HAND = 2  # of pooling jobs: as many as may be in flight, so that each is full
_Result = TypeVar("_Result")


class LocalEngine:
    """Not safe for several threads. It holds no reference cycle, so its memory returns as soon as it is dropped.

    A call's requests are `run` to their end. *Added* ones go on in any step, and their news is kept for `step`.
    """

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
        self.dtype: str = self._engine.dtype
        self.intake = Intake(self.config, self.tokenizer, self.max_model_len)
        self.pooling = PoolingIntake(self.config, self.tokenizer, self.max_model_len)
        self.catalogue = AdapterCatalogue(self.config.args)
        self._reply_of_job: dict[int, Reply] = {}  # for the unfinished choices
        self._added: dict[str, Reply] = {}  # by request id, until the last output is taken
        self._news: dict[Reply, None] = {}  # of those
        self._may_be_broken = False  # stays set if a second Ctrl-C cuts the clean-up short

    @property
    def limits(self) -> Limits:
        return self._engine.scheduler.limits

    def run(self, requests: Sequence[Request], report: Callable[[Reply], None], *, streaming: bool = False) -> None:
        """Runs the requests to their end. `report` hears of each as it finishes, or if `streaming` as it grows."""
        self._guarded_if_ready(partial(self._run, requests, report, streaming))

    def pool(self, batches: Iterator[list[Job]], report: Callable[[list[tuple[Job, Update]]], None]) -> None:
        """Runs pooling jobs, taking batches as they are needed. `report` hears of those that each step finishes."""
        with _collector_paused() if self._engine.device == "cuda" else nullcontext():
            self._guarded_if_ready(partial(self._pool, batches, report))

    def add(self, request: Request) -> None:
        self._guarded_if_ready(partial(self._add, request))

    def abort(self, request_ids: Sequence[str]) -> None:
        self._guarded(partial(self._abort, request_ids))

    def step(self) -> list[StepOutput]:
        return self._guarded(self._step)

    def unfinished_ids(self) -> Collection[str]:
        """Of the added requests."""
        self._recover()
        return self._added.keys()

    def load_adapters(self, lora_requests: Sequence[object]) -> list[LoadedAdapter | None]:
        return self.catalogue.load_each(lora_requests, self._load_adapter)

    def reset_prefix_cache(self) -> bool:
        self._recover()
        return self._engine.reset_prefix_cache()

    @property
    def outcome(self) -> upkeep.Outcome:
        return self._engine.outcome

    def obey(self, orders: Iterable[upkeep.Order], *, abort: bool = False) -> None:
        """Added requests are aborted, or else finish first. `step` has their last outputs."""
        self._guarded(partial(self._end_jobs, abort))
        for order in orders:
            # Cut short, these would leave the engine asleep and its outcome awake. The others may take minutes.
            with interrupt_deferred() if isinstance(order, upkeep.Sleep | upkeep.Wake) else nullcontext():
                self._engine.obey(order).check()

    def draft_counts(self) -> list[DraftCounts | None]:
        """For each replica."""
        return [self._engine.scheduler.load().drafts]

    def _load_adapter(self, request: LoRARequest) -> bytes:
        if (digest := self.catalogue.current_digest(request)) is None:
            sighting = self.catalogue.locate(request)
            digest = self._engine.load_adapter(sighting.files)
            self.catalogue.note(request, sighting, digest)
        return digest

    def _add(self, request: Request) -> None:
        self._added[request.id] = self._submit(request)

    def _abort(self, request_ids: Sequence[str]) -> None:
        for reply in [self._added.pop(each) for each in self._added.keys() & request_ids]:
            self._news.pop(reply, None)
            for job in reply.request.jobs:
                self._reply_of_job.pop(job.id, None)
                self._engine.abort(job.id)
        self._drain()

    def _end_jobs(self, abort: bool) -> None:
        for job_id in list(self._reply_of_job) if abort else ():
            self._engine.abort(job_id)
            self._record([Update(job_id, [], "abort")])
        while self._reply_of_job:
            self._record(self._engine.step())
        self._drain()

    def _step(self) -> list[StepOutput]:
        if self._reply_of_job:
            self._record(self._engine.step())
            self._drain()
        replies, self._news = self._news, {}
        for reply in replies:
            if reply.finished:
                del self._added[reply.request.id]
        return take_outputs(replies)

    def _run(self, requests: Sequence[Request], report: Callable[[Reply], None], streaming: bool) -> None:
        unfinished, failures = {self._submit(request) for request in requests}, Failures()

        def hear(reply: Reply) -> None:
            if reply.finished:
                unfinished.remove(reply)
                failures.note(reply)
            if streaming or reply.finished:
                report(reply)

        while unfinished:
            self._record(self._engine.step(), hear)
        self._drain()
        failures.warn(len(requests))

    def _submit(self, request: Request) -> Reply:
        reply = Reply(request, self.tokenizer)
        for job in request.jobs:
            self._reply_of_job[job.id] = reply
            self._engine.add(job)
        return reply

    def _record(self, updates: list[Update], hear: Callable[[Reply], None] = lambda _: None) -> None:
        """`hear` gets the replies that are a call's own."""
        reply_of_job = self._reply_of_job
        for update in updates:
            if update.job_id not in reply_of_job:  # drawn in the same step as a stop string, but after it
                continue
            reply = reply_of_job[update.job_id]
            if reply.record(update).finish_reason is not None:
                del reply_of_job[update.job_id]
                if update.finish_reason is None:
                    self._engine.abort(update.job_id)
            if self._added.get(reply.request.id) is not reply:
                hear(reply)
            elif reply.finished or is_incremental(reply.request):
                self._news[reply] = None

    def _drain(self) -> None:
        """Once no job is left, waits for the surplus steps that are in flight."""
        while not self._reply_of_job and self._engine.has_work:
            self._engine.step()

    def _pool(self, batches: Iterator[list[Job]], report: Callable[[list[tuple[Job, Update]]], None]) -> None:
        engine, limits = self._engine, self._engine.scheduler.limits
        jobs: dict[int, Job] = {}
        num_tokens = 0

        def is_well_fed() -> bool:
            steps = max(len(jobs) / limits.max_num_seqs, num_tokens / limits.max_num_batched_tokens)
            return steps >= _STEPS_IN_HAND

        while True:
            while not is_well_fed() and (batch := self._next_batch(batches, jobs)) is not None:
                for job in batch:
                    jobs[job.id] = job
                    num_tokens += len(job.prompt_token_ids)
                    engine.add(job)
            if not jobs:
                return self._drain()
            updates = engine.step()
            self._record(updates)
            finished = [(jobs.pop(update.job_id), update) for update in updates if update.job_id in jobs]
            num_tokens -= sum([len(job.prompt_token_ids) for job, _ in finished])
            report(finished)

    def _next_batch(self, batches: Iterator[list[Job]], unfinished_ids: Iterable[int]) -> list[Job] | None:
        """Prompts are checked as they are needed. A refusal ends the call's own jobs, and leaves the added ones."""
        try:
            return next(batches, None)
        except ValidationError:
            for job_id in unfinished_ids:
                self._engine.abort(job_id)
            self._drain()
            self._may_be_broken = False
            raise

    def _guarded_if_ready(self, work: Callable[[], None]) -> None:
        """An engine that is asleep refuses the work, and keeps the last outputs of added requests."""
        self._recover()
        self._engine.check_ready()
        self._guarded(work)

    def _guarded(self, work: Callable[[], _Result]) -> _Result:
        """If the work is cut short, every job is dropped."""
        self._recover()
        self._may_be_broken = True
        try:
            result = work()
            self._may_be_broken = False
            return result
        finally:
            self._recover()

    def _recover(self) -> None:
        if self._may_be_broken:
            self._engine.reset()
            self._reply_of_job, self._added, self._news = {}, {}, {}
            self._may_be_broken = False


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
