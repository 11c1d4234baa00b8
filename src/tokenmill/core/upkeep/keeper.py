"""Obeys the orders of tokenmill/upkeep.py, in a process that holds a model or a rank's part of one."""

import traceback
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokenmill import upkeep
from tokenmill.checks import one_line
from tokenmill.config.engine import EngineConfig
from tokenmill.core.adapters.reader import AdapterReader
from tokenmill.core.adapters.store import AdapterSupply
from tokenmill.core.upkeep.folders import FolderLoader, only_drafts
from tokenmill.core.upkeep.parking import Parking
from tokenmill.core.upkeep.replacing import Replacer
from tokenmill.errors import CapacityError, EngineNotReadyError, ModelError, TokenmillError
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Matrix
from tokenmill.weights.ledger import Ledger, Recipe, tensors_of


class Sleeper(Protocol):
    """A runner."""

    def caches(self) -> list[Tensor]: ...

    def forget_recordings(self) -> None: ...

    def forget_images(self) -> None: ...


class Ledgers(NamedTuple):
    model: Ledger
    draft_model: Ledger


class Keeper:
    """No step may be in flight."""

    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels,
        ledgers: Ledgers,
        adapters: AdapterSupply | None,
        runners: Sequence[Sleeper],
    ) -> None:
        self._kernels, self._ledgers, self._runners = kernels, ledgers, runners
        self._reader = adapters.reader if adapters and isinstance(adapters.reader, AdapterReader) else None
        has_own_adapter = adapters is not None and adapters.own is not None
        self._folders = FolderLoader(config, ledgers.model, kernels.device, has_own_adapter=has_own_adapter)
        self._parkings = {tag: Parking(kernels.device) for tag in upkeep.TAGS}
        self._asleep: list[upkeep.Tag] = []
        self._level = 0

    def obey(self, order: upkeep.Order) -> upkeep.Outcome:
        if isinstance(order, upkeep.Put) and order.tensor.is_cuda:  # the caller's stream is not ours
            torch.cuda.current_stream(order.tensor.device).synchronize()
        failure = None
        try:
            with self._kernels.active():
                self._obey(order)
        except Exception as error:
            failure = _explained(error)
            traceback.clear_frames(error.__traceback__)
        self._wait_for_device()
        return upkeep.Outcome(self._level if self._asleep else 0, self._obstacle(), failure)

    @cached_property
    def _replacer(self) -> Replacer:
        self._kernels.trim()  # or the first new matrix would lie beside the last old one, and stay as long
        return Replacer(self._ledgers.model, self._kernels.device)

    def _obey(self, order: upkeep.Order) -> None:
        if isinstance(order, upkeep.Sleep):
            self._sleep(order.level)
        elif isinstance(order, upkeep.Wake):
            self._wake(order.tags)
        elif isinstance(order, upkeep.Settle):
            if not self._obstacle():
                self._replacer.settle()
                self._kernels.trim()
        elif "weights" in self._asleep:
            raise EngineNotReadyError("The weights are asleep; call wake_up(tags=['weights']) before replacing them.")
        else:
            self._replace(order)

    def _replace(self, order: upkeep.Order) -> None:
        is_original = isinstance(order, upkeep.LoadFolder) and self._folders.is_original(order)
        if self._reader is not None and not is_original:
            only_checks = order.only_checks if isinstance(order, upkeep.LoadFolder) else False
            self._reader.leave_base(only_checks=only_checks or isinstance(order, upkeep.CheckTensors))
        for runner in self._runners:
            runner.forget_images()
        if isinstance(order, upkeep.CheckTensors):
            self._replacer.check(order)
        elif isinstance(order, upkeep.Put):
            self._replacer.put(order.name, order.tensor)
        elif isinstance(order, upkeep.PutBytes):
            self._replacer.put(order.name, _tensor_of(order))
        elif isinstance(order, upkeep.LoadFolder):
            self._folders.load(order, self._replacer)
            if self._reader is not None and is_original and not order.only_checks:
                self._reader.return_to_base()
        else:
            self._replacer.commit()

    def _sleep(self, level: int) -> None:
        """Vectors stay, since they are small. So do the values of what only drafts, which no trainer could supply."""
        self._wait_for_device()
        self._level, self._asleep = max(level, self._level if "weights" in self._asleep else 0), list(upkeep.TAGS)
        for runner in self._runners:
            runner.forget_recordings()
            runner.forget_images()
            self._parkings["kv_cache"].release(runner.caches(), keep=False)
        for ledger in self._ledgers:
            for recipe in ledger.recipes:
                keep = level == 1 or ledger is self._ledgers.draft_model or only_drafts(recipe)
                if (matrices := _matrices_of(recipe)) and not keep:
                    self._replacer.lose(recipe)
                self._parkings["weights"].release(matrices, keep=keep)
        self._kernels.trim()

    def _wake(self, tags: list[upkeep.Tag]) -> None:
        self._kernels.trim()  # what a trainer has freed may still be in torch's cache
        try:
            for tag in [tag for tag in self._asleep if tag in tags]:
                self._parkings[tag].restore()
                self._asleep.remove(tag)
        finally:
            self._kernels.trim()

    def _obstacle(self) -> str:
        if self._asleep:
            return f"The engine is asleep ({' and '.join(self._asleep)}); call wake_up first."
        return self._replacer.obstacle()

    def _wait_for_device(self) -> None:
        if self._kernels.device.type == "cuda":
            with self._kernels.active():
                torch.cuda.current_stream(self._kernels.device).synchronize()


def _matrices_of(recipe: Recipe) -> list[Tensor]:
    return [each for part in recipe.parts for each in tensors_of(part) if isinstance(part, Matrix) or each.ndim > 1]


def _tensor_of(order: upkeep.PutBytes) -> Tensor:
    data = bytearray().join(order.pieces)
    return torch.frombuffer(data, dtype=getattr(torch, order.dtype)).view(order.shape)


def _explained(error: Exception) -> tuple[str, str]:
    if isinstance(error, TokenmillError):
        return type(error).__name__, str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
        return CapacityError.__name__, "Memory ran out; free some, and repeat the call."
    cause = f"{type(error).__name__}: {one_line(error)}"
    return ModelError.__name__, f"The engine's memory could not be changed ({cause}); mend that, and repeat the call."
