"""The messages between a front and an engine in another process, and their form on the socket pair that joins them.

They are MessagePack, each after its length. Only token ids cross: text stays in the front.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec

from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.files import ModelFiles
from tokenmill.config.generation import GenerationConfig
from tokenmill.config.model import ModelConfig
from tokenmill.plan import Job, Limits, Load, Update

READ_BYTES = 1 << 18
_LENGTH = struct.Struct("<Q")


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    """The front's first message: what it resolved, so that the two cannot disagree."""

    arguments: dict[str, Any]
    model: ModelConfig
    files: ModelFiles
    generation: GenerationConfig
    adapter: AdapterFiles | None


class Add(_Message):
    jobs: list[Job]


class Abort(_Message):
    job_ids: list[int]


class ResetPrefixCache(_Message):
    pass


class LoadAdapter(_Message):
    """Each gets one AdapterLoaded, in the same order."""

    files: AdapterFiles


class Ready(_Message):
    limits: Limits
    device: str  # "cpu" or "cuda"
    dtype: str


class Failed(_Message):
    """The engine's last message."""

    kind: str  # the name of a class in tokenmill.errors
    message: str


class Report(_Message):
    """One for each step, even with no updates: it also shows that the engine makes progress."""

    updates: list[Update]
    load: Load


class PrefixCacheReset(_Message):
    done: bool


class AdapterLoaded(_Message):
    digest: bytes | None
    refusal: str = ""  # where there is no digest


Command: TypeAlias = Start | Add | Abort | ResetPrefixCache | LoadAdapter
News: TypeAlias = Ready | Failed | Report | PrefixCacheReset | AdapterLoaded
_Kind = TypeVar("_Kind", bound=_Message)

_encoder = msgspec.msgpack.Encoder(enc_hook=str)  # for paths


def frame(message: Command | News) -> bytes:
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


class Inbox(Generic[_Kind]):
    """Gathers bytes as they come into whole messages."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds, dec_hook=lambda _, text: Path(text))
        self._unread = bytearray()

    def feed(self, data: bytes) -> None:
        self._unread += data

    def __iter__(self) -> Iterator[_Kind]:
        unread = self._unread
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            body = unread[_LENGTH.size : end]
            del unread[:end]
            yield self._decoder.decode(body)
