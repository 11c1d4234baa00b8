"""Several replicas, for a caller that waits: what `local.py` is for one."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

from tokenmill import upkeep
from tokenmill.api.adapters import LoadedAdapter
from tokenmill.api.failures import Failures
from tokenmill.api.intake import Request
from tokenmill.api.loop_thread import LoopThread, Post
from tokenmill.api.pooling.requests import as_requests, result_of
from tokenmill.api.remote import RemoteEngine
from tokenmill.api.remote_stepper import RemoteStepper
from tokenmill.api.reply import Reply
from tokenmill.api.routing.backlog import Backlog
from tokenmill.api.stepping import StepOutput
from tokenmill.config.options import EngineArgs
from tokenmill.plan import DraftCounts, Job, Update


class BlockingEngine:
    """Not safe for several threads. Its own thread never refers to it, so dropping it ends the replicas at once."""

    def __init__(self, args: EngineArgs) -> None:
        engine = self._engine = RemoteEngine(args)
        self._thread = LoopThread(engine.close)
        weakref.finalize(self, self._thread.close)
        self.config, self.intake, self.max_model_len = engine.config, engine.intake, engine.max_model_len
        self.tokenizer, self.chat_templates, self.pooling = engine.tokenizer, engine.chat_templates, engine.pooling
        self.dtype, self.limits, self.catalogue = engine.dtype, engine.replicas[0].limits, engine.catalogue
        self._stepper = RemoteStepper(engine)
        self._thread.call(partial(_attach, engine))

    def run(self, requests: Sequence[Request], report: Callable[[Reply], None]) -> None:
        """Runs the requests to their end. `report` hears of each as it finishes."""
        self._thread.call(partial(_run, self._engine, requests), report)

    def pool(self, batches: Iterator[list[Job]], report: Callable[[list[tuple[Job, Update]]], None]) -> None:
        """As `LocalEngine.pool`."""
        self.run(as_requests(batches), lambda reply: report([result_of(reply)]))

    def add(self, request: Request) -> None:
        stepper = self._stepper
        self._thread.call(lambda _: stepper.add(request))

    def abort(self, request_ids: Sequence[str]) -> None:
        stepper = self._stepper
        self._thread.call(lambda _: stepper.abort(request_ids))

    def step(self) -> list[StepOutput]:
        stepper = self._stepper
        return self._thread.call(lambda _: stepper.step())

    def unfinished_ids(self) -> Collection[str]:
        return self._stepper.streams.keys()

    def load_adapters(self, lora_requests: Sequence[object]) -> list[LoadedAdapter | None]:
        engine, thread = self._engine, self._thread
        return engine.catalogue.load_each(
            lora_requests, lambda request: thread.call(lambda _: engine.load_adapter(request)).digest
        )

    def reset_prefix_cache(self) -> bool:
        engine = self._engine
        return self._thread.call(lambda _: engine.reset_prefix_cache())

    @property
    def outcome(self) -> upkeep.Outcome:
        engine = self._engine
        self._thread.call(lambda _: engine.upkeep.wait())
        return engine.upkeep.outcome

    def obey(self, orders: Iterable[upkeep.Order], *, abort: bool = False) -> None:
        """As `LocalEngine.obey`. A caller's iterator and tensors are touched only in its own thread."""
        for order in orders:
            self._thread.call(partial(_obey, self._engine, upkeep.sendable(order), abort))

    def draft_counts(self) -> list[DraftCounts | None]:
        return [replica.load.drafts for replica in self._engine.replicas]


async def _attach(engine: RemoteEngine, _: Post) -> None:
    engine.attach()


async def _obey(engine: RemoteEngine, order: upkeep.Order, abort: bool, _: Post) -> None:
    await engine.upkeep.obey([order], abort=abort)


async def _run(engine: RemoteEngine, requests: Sequence[Request], post: Post) -> None:
    await engine.upkeep.wait()  # for an order whose call was interrupted
    stream, failures = engine.open(requests, incremental=False), Failures()
    with Backlog(engine, stream):
        async for replies in stream:
            for reply in replies:
                failures.note(reply)
                post(reply)
    failures.warn(len(requests))
