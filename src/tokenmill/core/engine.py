"""The step loop: plan, launch, record."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tokenmill import upkeep
from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.engine import EngineConfig
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import has_ranks
from tokenmill.config.pooler import Pooler
from tokenmill.core.adapters.store import AdapterStore
from tokenmill.core.guidance.guides import Guides
from tokenmill.core.importing import import_torch
from tokenmill.core.started import Started, Step
from tokenmill.plan import DraftCounts, Job, Limits, Plan, Update
from tokenmill.scheduler.beams.scheduler import BeamScheduler
from tokenmill.scheduler.pooling import EncoderScheduler, PoolingScheduler
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.speculation.scheduler import SpeculativeScheduler
from tokenmill.text.grammar.vocabulary import vocabulary_of
from tokenmill.text.tokenizer import Tokenizer


def starter(args: EngineArgs) -> Callable[[EngineConfig], Started]:
    """Imports torch, unless the model is to run in ranks."""
    if has_ranks(args):
        from tokenmill.core.ranks.runner import start_ranks

        return start_ranks
    import_torch()
    from tokenmill.core.startup import start_runner

    return start_runner


class Engine:
    """Token ids in, token ids out. One thread at a time may call it."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        """Only constraints need the tokenizer."""
        args, started = config.args, starter(config.args)(config)
        self.runner, limits, self.device, self.dtype, self._close, supply, self.draft, self.check, keeper = started
        self.adapters = None if supply is None else AdapterStore(supply, args.max_cpu_loras or args.max_loras)
        self.pooler = config.model.pooler
        self.scheduler = _new_scheduler(limits, self.pooler)
        self._vocabulary = partial(vocabulary_of, config, tokenizer)
        self._guides = Guides(self.scheduler, self._vocabulary)
        self.max_model_len = limits.max_model_len
        self._in_flight: deque[tuple[Plan, Step]] = deque()
        self._rotary = config.model.rotary
        # A GPU works while the host plans its next step. On a CPU the two are the same cores.
        overlaps = self.device == "cuda" if args.async_scheduling is None else args.async_scheduling
        self._max_in_flight = max(2 if overlaps else 1, limits.num_stages)
        self._keeper = keeper
        self.outcome = upkeep.Outcome()  # of the latest order
        self._is_settled = True

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._guides.has_work or bool(self._in_flight)

    def add(self, job: Job) -> None:
        self.check_ready()
        rotary, prompt_length = self._rotary, len(job.prompt_token_ids)
        if rotary is not None and rotary.stretches(prompt_length):
            job = replace(job, cache_salt=b"\xff%d:%b" % (prompt_length, job.cache_salt))  # no text begins with \xff
        if self.adapters is not None and self.adapters.default is not None:
            job = replace(job, adapter=self.adapters.default)
        self._guides.add(job)

    def load_adapter(self, files: AdapterFiles) -> bytes:
        """Returns the digest by which jobs name it. Only for an engine with enable_lora."""
        assert self.adapters is not None
        return self.adapters.keep(*self.adapters.read(files), self.scheduler)

    def abort(self, job_id: int) -> None:
        self._guides.abort(job_id)

    def step(self) -> list[Update]:
        """Fills the device's queue, then waits for the oldest step in it."""
        updates: list[Update] = []
        guides, in_flight = self._guides, self._in_flight
        guides.admit_compiled()
        while len(in_flight) < self._max_in_flight and not guides.holds_launches and (plan := self.scheduler.plan()):
            if self.adapters is not None:
                updates += self.adapters.fill_slots(plan, self.scheduler)
            in_flight.append((plan, guides.launch(plan, self.runner)))
        if in_flight:
            plan, step = in_flight.popleft()
            updates += self.scheduler.record(plan, step.wait())
        return guides.follow(updates)

    def reset_prefix_cache(self) -> bool:
        return self.scheduler.reset_prefix_cache()

    def obey(self, order: upkeep.Order) -> upkeep.Outcome:
        """Only once every job has ended or been aborted. It empties the prefix cache."""
        assert self._keeper is not None
        while self.has_work:  # steps that were in flight at an abort
            self.step()
        self.reset_prefix_cache()
        self._is_settled = False
        self.outcome = self._keeper.obey(order)
        return self.outcome

    def check_ready(self) -> None:
        """Raises EngineNotReadyError while asleep or short of weights, and whatever keeps new ones from settling."""
        if not self._is_settled:
            self.obey(upkeep.Settle()).check()
            self.outcome.check_ready()
            self._is_settled = True

    def reset(self, *, keep_counts: bool = True) -> None:
        """Drops every job and cached block, after a failure.

        An interrupt can land between any two lines, and a failed step has published blocks that it never filled.
        The runner keeps nothing that a plan relies on unchecked, so a new scheduler is all that it takes.
        """
        self._in_flight.clear()
        counts = self.scheduler.load().drafts if keep_counts else None
        self.scheduler = _new_scheduler(self.scheduler.limits, self.pooler, counts)
        self._guides = Guides(self.scheduler, self._vocabulary)

    def close(self) -> None:
        """Returns the memory and the threads. The engine cannot be used afterwards."""
        self.reset()
        del self.runner, self.adapters, self.draft, self._keeper
        self._close()


def _new_scheduler(limits: Limits, pooler: Pooler | None, counts: DraftCounts | None = None) -> Scheduler:
    if pooler is not None:
        return PoolingScheduler(limits) if pooler.encoder is None else EncoderScheduler(limits)
    return BeamScheduler(limits) if limits.speculation is None else SpeculativeScheduler(limits, counts)
