"""What an idle engine can be told to do to its memory, and its answer. Replicas and ranks get the same orders."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from tokenmill import errors
from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.files import ModelFiles

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache")
MAX_SAMPLE = 64  # numbers
_PIECE_BYTES = 1 << 30  # MessagePack's limit is 4 GiB


class _Order(msgspec.Struct, tag=True, array_like=True):
    pass


class Header(NamedTuple):
    name: str
    shape: tuple[int, ...]
    sample: list[float]  # all of a small tensor; sums that tell a vocabulary's matrix from another; or nothing


class CheckTensors(_Order):
    """Changes nothing. Each tensor is checked before it is put."""

    headers: list[Header]
    begins: bool  # a replacement, which a Commit ends


class Put(_Order):
    name: str
    tensor: Any  # the caller's own, which it may change once the order is obeyed

    def in_bytes(self) -> "PutBytes":
        data = self.tensor.cpu().contiguous().flatten().view(import_module("torch").uint8).numpy().data
        pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
        return PutBytes(self.name, str(self.tensor.dtype).removeprefix("torch."), tuple(self.tensor.shape), pieces)


class PutBytes(_Order):
    name: str
    dtype: str
    shape: tuple[int, ...]
    pieces: list[memoryview]


class Commit(_Order):
    """Until then, the tensors that were put count as missing: a replacement that broke off is never used."""


class LoadFolder(_Order):
    files: ModelFiles
    adapter: AdapterFiles | None
    only_checks: bool


class Settle(_Order):
    """Comes before the next job. A matrix of which only some modules were put keeps the others."""


class Sleep(_Order):
    level: int


class Wake(_Order):
    tags: list[Tag]


Sendable: TypeAlias = CheckTensors | PutBytes | Commit | LoadFolder | Settle | Sleep | Wake
Order: TypeAlias = Sendable | Put


def sendable(order: Order) -> Sendable:
    return order.in_bytes() if isinstance(order, Put) else order


class Outcome(NamedTuple):
    """Every order leaves the engine sound, whether it failed or not."""

    sleep_level: int = 0  # 0 once all is awake
    obstacle: str = ""  # why no job can run now, and the remedy
    failure: tuple[str, str] | None = None  # the name of a class in tokenmill.errors, and its message

    @classmethod
    def of_all(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """The worst of each field."""
        obstacle = next((each.obstacle for each in outcomes if each.obstacle), "")
        failure = next((each.failure for each in outcomes if each.failure), None)
        return cls(max((each.sleep_level for each in outcomes), default=0), obstacle, failure)

    def check(self) -> None:
        if self.failure is not None:
            raise errors.named(self.failure[0])(self.failure[1])

    def check_ready(self) -> None:
        if self.obstacle:
            raise errors.EngineNotReadyError(self.obstacle)
