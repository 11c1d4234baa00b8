"""The messages between a front and an engine in another process, and their form on the socket pair that joins them.

They are MessagePack, each after its length. Only token ids, pixels and new weights cross: text stays in the front.
"""

import struct
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec

from tokenmill import upkeep
from tokenmill.checks import one_line
from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.engine import EngineConfig
from tokenmill.config.files import ModelFiles
from tokenmill.config.generation import GenerationConfig
from tokenmill.config.model import ModelConfig
from tokenmill.config.options import EngineArgs
from tokenmill.config.speculative_options import SpeculativeArgs
from tokenmill.config.vision import VisionConfig
from tokenmill.errors import EngineDeadError, TokenmillError
from tokenmill.plan import Constraint, Image, Job, Limits, Load, LogitEdits, PlacedImage, Update

READ_BYTES = 1 << 18
# With work in hand and no step for this long, an engine counts as hung. A long prefill on a small CPU takes minutes.
STALL_SECONDS = {"cuda": 60.0, "cpu": 600.0}
_LENGTH = struct.Struct("<Q")
_Value = TypeVar("_Value")


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Prepare(Message):
    """May come before Start: the model is to run in the engine's own process, which can import torch meanwhile."""


class Start(Message):
    """What the front resolved, so that the two cannot disagree."""

    arguments: dict[str, Any]
    model: ModelConfig
    files: ModelFiles
    tokenizer_folder: Path | None
    generation: GenerationConfig
    adapter: AdapterFiles | None
    speculation: dict[str, Any] | None
    draft: "Start | None"
    replica: int
    vision: VisionConfig | None
    why_blind: str

    @classmethod
    def of(cls, config: EngineConfig) -> "Start":
        # These two are already applied, and may hold functions and other objects.
        arguments = vars(config.args) | {"hf_overrides": None, "speculative_config": None}
        speculation = vars(config.speculation) if config.speculation else None
        draft = cls.of(config.draft) if config.draft else None
        shape = (config.model, config.files, config.tokenizer_folder, config.generation, config.adapter)
        return cls(arguments, *shape, speculation, draft, config.replica, config.vision, config.why_blind)

    def config(self) -> EngineConfig:
        args, speculation = (
            EngineArgs(**self.arguments),
            SpeculativeArgs(**self.speculation) if self.speculation else None,
        )
        draft = self.draft.config() if self.draft else None
        shape = (self.model, self.files, self.tokenizer_folder, self.generation, self.adapter)
        return EngineConfig(args, *shape, speculation, draft, self.replica, self.vision, self.why_blind)


class Add(Message):
    """What jobs share crosses once. A copy of a long list for each choice could exhaust the engine's memory."""

    prompts: list[list[int]]
    edits: list[LogitEdits | None]
    stops: list[frozenset[int]]
    constraints: list[Constraint | None]
    images: dict[bytes, Image]  # by digest
    bare_jobs: list[tuple[Job, int, int, int, int, list[tuple[int, bytes]]]]  # each with its places in those five

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> "Add":
        prompts, prompt_places = _distinct([job.prompt_token_ids for job in jobs])
        edits, edit_places = _distinct([job.sampling.edits for job in jobs])
        stops, stop_places = _distinct([job.stop_token_ids for job in jobs])
        constraints, constraint_places = _distinct([job.sampling.constraint for job in jobs])
        images = {image.digest: image for job in jobs for _, image in job.images}
        image_places = [[(start, image.digest) for start, image in job.images] for job in jobs]
        bare = [_filled(job, [], None, frozenset(), None, ()) for job in jobs]
        placed = zip(bare, prompt_places, edit_places, stop_places, constraint_places, image_places, strict=True)
        return cls(prompts, edits, stops, constraints, images, list(placed))

    def jobs(self) -> Iterator[Job]:
        for job, prompt, edits, stops, constraint, images in self.bare_jobs:
            shared = self.prompts[prompt], self.edits[edits], self.stops[stops], self.constraints[constraint]
            yield _filled(job, *shared, tuple(PlacedImage(start, self.images[digest]) for start, digest in images))


def _distinct(values: list[_Value]) -> tuple[list[_Value], list[int]]:
    """The distinct objects, and each value's place among them."""
    by_identity = {id(value): value for value in values}
    places = {identity: place for place, identity in enumerate(by_identity)}
    return list(by_identity.values()), [places[id(value)] for value in values]


def _filled(
    job: Job,
    prompt: list[int],
    edits: LogitEdits | None,
    stops: frozenset[int],
    constraint: Constraint | None,
    images: tuple[PlacedImage, ...],
) -> Job:
    sampling = replace(job.sampling, edits=edits, constraint=constraint)
    return replace(job, prompt_token_ids=prompt, sampling=sampling, stop_token_ids=stops, images=images)


class Abort(Message):
    job_ids: list[int]


class ResetPrefixCache(Message):
    pass


class LoadAdapter(Message):
    """Each gets one AdapterLoaded, in the same order."""

    files: AdapterFiles


class Keep(Message):
    """Gets one Kept. The front sends it only once every job has ended or been aborted."""

    order: upkeep.Sendable


class Ready(Message):
    limits: Limits
    device: str  # "cpu" or "cuda"
    dtype: str


class Failed(Message):
    """The engine's last message."""

    kind: str  # the name of a class in tokenmill.errors
    message: str

    @classmethod
    def of(cls, error: Exception, *, show_trace: bool = True) -> "Failed":
        if isinstance(error, TokenmillError):
            return cls(type(error).__name__, str(error))
        if show_trace:
            traceback.print_exception(error)
        return cls(EngineDeadError.__name__, f"The engine failed with {type(error).__name__}: {one_line(error)}")


class Report(Message):
    """One for each step, even with no updates: it also shows that the engine makes progress."""

    updates: list[Update]
    load: Load


class PrefixCacheReset(Message):
    done: bool


class AdapterLoaded(Message):
    digest: bytes | None
    refusal: str = ""  # where there is no digest


class Kept(Message):
    outcome: upkeep.Outcome


Command: TypeAlias = Prepare | Start | Add | Abort | ResetPrefixCache | LoadAdapter | Keep
News: TypeAlias = Ready | Failed | Report | PrefixCacheReset | AdapterLoaded | Kept
_Kind = TypeVar("_Kind", bound=Message)

_encoder = msgspec.msgpack.Encoder(enc_hook=str)  # for paths


def frame(message: Message) -> bytes:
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
