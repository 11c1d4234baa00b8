"""Gives orders to every replica, at a moment when none of them has a job."""

import asyncio
import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from tokenmill import upkeep
from tokenmill.api.upkeep.orders import to_load, to_sleep, to_wake
from tokenmill.errors import EngineNotReadyError

if TYPE_CHECKING:
    from tokenmill.api.remote import RemoteEngine

_POLL_SECONDS = 0.005


class ReplicaUpkeep:
    def __init__(self, engine: "RemoteEngine") -> None:
        self._engine = engine
        self._is_ordering = False

    @property
    def outcome(self) -> upkeep.Outcome:
        return upkeep.Outcome.of_all([replica.outcome for replica in self._engine.live])

    def check_ready(self) -> None:
        if self._is_busy():
            raise EngineNotReadyError(
                "The engine is replacing its weights, falling asleep or waking; try again shortly."
            )
        for replica in self._engine.live:
            replica.outcome.check_ready()

    async def wait(self) -> None:
        """Until no orders are being obeyed."""
        self._engine.attach()
        while self._is_busy():
            await asyncio.sleep(_POLL_SECONDS)

    async def is_sleeping(self) -> bool:
        await self.wait()
        return self.outcome.sleep_level > 0

    async def sleep(self, level: object, mode: object) -> None:
        await self.obey(to_sleep(level, mode), abort=mode == "abort")

    async def wake_up(self, tags: object) -> None:
        waking = to_wake(tags)
        if await self.is_sleeping():
            await self.obey(waking)

    async def load_weights(self, source: object) -> None:
        is_name = isinstance(source, str | os.PathLike)  # tensors are touched only in the caller's thread
        make_orders = partial(to_load, source, self._engine.config)
        await self.obey(await asyncio.to_thread(make_orders) if is_name else make_orders())

    async def obey(self, orders: Iterable[upkeep.Order], *, abort: bool = False) -> None:
        """The engine takes no new requests meanwhile. Those that it has are aborted, or else finish first."""
        engine = self._engine
        await self.wait()
        self._is_ordering = True
        try:
            for replica in engine.live if abort else ():
                replica.abort_all()
            while engine.num_jobs:
                await asyncio.sleep(_POLL_SECONDS)
            if engine.router is not None:
                for replica in engine.live:
                    engine.router.forget_prefixes(replica.index)
            for order in orders:
                await self._tell_all(upkeep.sendable(order))
        finally:
            self._is_ordering = False

    async def _tell_all(self, order: upkeep.Sendable) -> None:
        outcomes = await self._engine.ask_all(lambda replica: replica.obey(order))
        upkeep.Outcome.of_all(list(outcomes.values())).check()

    def _is_busy(self) -> bool:
        """An order may outlive the call that gave it."""
        return self._is_ordering or any(replica.owes_outcome for replica in self._engine.live)
