"""An engine whose replicas run in other processes, behind one door."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import TypeVar

from tokenmill import checks, link
from tokenmill.api.adapters import AdapterCatalogue, LoadedAdapter
from tokenmill.api.child import Child
from tokenmill.api.images.layouts import processor_class
from tokenmill.api.intake import Intake, Request
from tokenmill.api.observer import JobProgress
from tokenmill.api.pooling.intake import PoolingIntake
from tokenmill.api.replica import Replica
from tokenmill.api.reply import Reply
from tokenmill.api.routing.follower import Follower
from tokenmill.api.routing.router import Router
from tokenmill.api.starting import start_together
from tokenmill.api.stream import Stream
from tokenmill.api.upkeep.replicas import ReplicaUpkeep
from tokenmill.config.engine import resolve
from tokenmill.config.environment import seconds_setting
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import has_ranks
from tokenmill.errors import EngineDeadError, ModelError, ValidationError
from tokenmill.logs import logger
from tokenmill.lora_request import LoRARequest
from tokenmill.text.chat import engine_templates
from tokenmill.text.grammar.vocabulary import build_in_background
from tokenmill.text.tokenizer import Tokenizer

_RANKS_GRACE_SECONDS = 5  # an engine that waits for a rank has the same limit, and can say which rank it is
_Answer = TypeVar("_Answer")


class ReplicaLostError(EngineDeadError):
    """One replica has ended while others go on, so the request may be sent again."""


class RemoteEngine:
    """Creating it blocks until the model is loaded. From then on it belongs to one event loop at a time."""

    def __init__(self, args: EngineArgs) -> None:
        stall_seconds = seconds_setting("ENGINE_ITERATION_TIMEOUT_S")
        children: list[Child] = []
        try:
            children.extend(Child(args) for _ in range(args.data_parallel_size))
            self.config = resolve(args)
            self.tokenizer = Tokenizer(self.config.tokenizer_folder) if self.config.tokenizer_folder else None
            self.chat_templates = engine_templates(self.tokenizer, args.chat_template) if self.tokenizer else {}
            if self.config.model.pooler is None:
                build_in_background(self.config, self.tokenizer)
            if self.config.vision is not None:  # the import takes seconds, for which the engine is loading anyway
                threading.Thread(target=processor_class, args=[self.config.vision.family]).start()
            all_ready = start_together(children, self.config)
        except BaseException:
            _close_all(children)
            raise
        grace = _RANKS_GRACE_SECONDS if has_ranks(args) else 0
        self.replicas = [
            Replica(index, child, ready.limits, (stall_seconds or link.STALL_SECONDS[ready.device]) + grace, self._lose)
            for index, (child, ready) in enumerate(zip(children, all_ready, strict=True))
        ]
        self.live = list(self.replicas)
        self.router = Router([replica.limits for replica in self.replicas]) if len(self.replicas) > 1 else None
        if self.router is not None:
            for replica in self.replicas:
                replica.observers.append(Follower(self.router, replica.index))
        self.max_model_len = min(replica.limits.max_model_len for replica in self.replicas)
        self.dtype = all_ready[0].dtype
        self.intake = Intake(self.config, self.tokenizer, self.max_model_len)
        self.pooling = PoolingIntake(self.config, self.tokenizer, self.max_model_len)
        self.catalogue = AdapterCatalogue(self.config.args)
        self.upkeep = ReplicaUpkeep(self)
        self.failure: EngineDeadError | None = None  # once no replica is left
        self._loading: dict[str, asyncio.Task[bytes]] = {}  # by path

    @property
    def num_jobs(self) -> int:
        return sum(replica.num_jobs for replica in self.live)

    @property
    def num_prompt_tokens(self) -> int:
        """Of the unfinished jobs."""
        return sum(replica.num_prompt_tokens for replica in self.live)

    def death(self) -> EngineDeadError | None:
        """`failure`, or the death of all that are left, which no event loop has heard of yet."""
        if self.failure is not None:
            return self.failure
        deaths = [replica.child.death() for replica in self.live]
        return deaths[-1] if all(deaths) else None

    def unfinished_jobs(self) -> Iterator[JobProgress]:
        return (progress for replica in self.live for progress in replica.unfinished_jobs())

    def attach(self) -> None:
        """Moves to the running event loop, on which even an idle replica's death is then noticed at once."""
        for replica in self.replicas:
            replica.attach()
        if self.failure is not None:
            raise copy(self.failure)

    def submit(self, requests: Sequence[Request], *, incremental: bool) -> Stream:
        """The caller must `abort` the stream when it stops reading, which does nothing if all has finished."""
        stream = self.open(requests, incremental=incremental)
        if self.router is None:
            self.replicas[0].add(stream, stream.replies)
            return stream
        shares: defaultdict[int, list[Reply]] = defaultdict(list)
        for reply in stream.replies:
            shares[self.router.place(reply.request.jobs, pinned=reply.request.replica)].append(reply)
        for index, replies in shares.items():
            self.replicas[index].add(stream, replies)
        return stream

    def open(self, requests: Sequence[Request], *, incremental: bool) -> Stream:
        """A stream whose requests no replica has yet."""
        self.attach()
        self.upkeep.check_ready()
        for request in requests:
            if request.replica is not None:
                self._check_pin(request.replica)
        return Stream([Reply(request, self.tokenizer) for request in requests], incremental=incremental)

    def abort(self, stream: Stream) -> None:
        """Its unfinished choices end with "abort"."""
        for replica in self.live:
            replica.abort(stream)

    async def reset_prefix_cache(self) -> bool:
        """Whether every replica could."""
        answers = await self.ask_all(Replica.reset_prefix_cache)
        for replica, is_done in answers.items():
            if is_done and self.router is not None:
                self.router.forget_prefixes(replica.index)
        return all(answers.values())

    async def load_adapter(self, lora_request: object) -> LoadedAdapter:
        """Returns once every replica has accepted the files as they now are. A fault in them raises ModelError."""
        request = self.catalogue.checked(lora_request)
        path, loop = request.lora_path, asyncio.get_running_loop()
        while (digest := await asyncio.to_thread(self.catalogue.current_digest, request)) is None:
            # A burst of requests for a new adapter reads it once. Those that only waited look at the files again.
            if (task := self._loading.get(path)) is not None and task.get_loop() is loop and not task.done():
                await asyncio.wait([task])
                continue
            task = self._loading[path] = loop.create_task(self._read_adapter(request))
            return self.catalogue.loaded(request, await task)
        return self.catalogue.loaded(request, digest)

    def close(self, reason: EngineDeadError | None = None) -> None:
        """Ends the processes. Whoever is waiting for them gets `reason`."""
        if self.failure is not None:
            return
        self.failure, self.live = reason or EngineDeadError("The engine was shut down; start a new one."), []
        for replica in self.replicas:
            replica.fail(self.failure)
        _close_all([replica.child for replica in self.replicas])

    def _lose(self, replica: Replica, cause: EngineDeadError) -> None:
        if len(self.replicas) == 1:
            self.close(cause)
        elif len(self.live) == 1:
            self.close(EngineDeadError(f"Replica {replica.index} has ended, and none is left. {cause}"))
        else:
            self.live = [each for each in self.live if each is not replica]
            error = ReplicaLostError(
                f"Replica {replica.index} has ended, which leaves {len(self.live)} of {len(self.replicas)}. {cause}"
            )
            logger.error("%s", error)
            replica.fail(error)
            replica.child.reap_later()

    def _check_pin(self, index: int) -> None:
        name = "data_parallel_rank"
        if self.replicas[checks.integer(name, index, 0, len(self.replicas) - 1)].failure is not None:
            others = ", ".join(str(replica.index) for replica in self.live)
            raise ValidationError(
                f"{name} names replica {index}, which has ended. Choose from {others}, or leave it out.", parameter=name
            )

    async def ask_all(self, ask: Callable[[Replica], asyncio.Future[_Answer]]) -> dict[Replica, _Answer]:
        """The answers of the replicas that are still alive once all have answered."""
        self.attach()
        answers = {replica: ask(replica) for replica in self.live}
        await asyncio.gather(*answers.values(), return_exceptions=True)
        if self.failure is not None:
            raise copy(self.failure)
        return {replica: answers[replica].result() for replica in self.live}

    async def _read_adapter(self, request: LoRARequest) -> bytes:
        try:
            sighting = await asyncio.to_thread(self.catalogue.locate, request)
            answers = await self.ask_all(lambda replica: replica.load_adapter(sighting.files))
        finally:
            self._loading.pop(request.lora_path, None)
        digests = set()
        for loaded in answers.values():
            if loaded.digest is None:
                raise ModelError(loaded.refusal)
            digests.add(loaded.digest)
        if len(digests) > 1:
            raise ModelError(f"The adapter {request.lora_path!r} changed while the replicas read it; load it again.")
        (digest,) = digests
        self.catalogue.note(request, sighting, digest)
        return digest


def _close_all(children: Sequence[Child]) -> None:
    for child in children:  # all first, since each may take seconds to give up its memory
        child.kill()
    for child in children:
        child.close()
