"""A step's images: their embeddings, and what they do to positions and to attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.config.recent import Recent
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Batch
from tokenmill.layers.rotary import Rotary
from tokenmill.parallel import Peers
from tokenmill.plan import Chunk, Image, Plan
from tokenmill.runner.transfer import upload

KEPT_BYTES = 128 << 20  # of embeddings


class _Run(NamedTuple):
    """The part of one image that is in a step."""

    image: Image
    own: range  # among the image's tokens
    first: int  # among the step's


def _overlap(chunk: Chunk, start: int, image: Image) -> range:
    return range(max(chunk.start - start, 0), min(chunk.end - start, image.num_tokens))


def _runs(chunks: Sequence[Chunk]) -> Iterator[_Run]:
    first = 0
    for chunk in chunks:
        for start, image in chunk.job.images:
            if own := _overlap(chunk, start, image):
                yield _Run(image, own, first + start + own.start - chunk.start)
        first += len(chunk.token_ids)


def shift_positions(positions: NDArray[np.int32], chunks: Sequence[Chunk], rotary: Rotary) -> None:
    """M-RoPE: an image's tokens turn by their rows and columns, so it takes only its longer side's positions."""
    first = 0
    for chunk in chunks:
        skipped = 0
        for start, image in chunk.job.images:
            if own := _overlap(chunk, start, image):
                at = first + start + own.start - chunk.start
                rows, columns = np.divmod(own, image.columns)
                places = start - skipped + np.stack([0 * rows, rows, columns], axis=1)
                positions[at : at + len(own)] = rotary.lend_image_rows(
                    at, upload(places, np.int64, rotary.table.device)
                )
            surplus = image.num_tokens - max(image.rows, image.columns)
            positions[first + max(start + image.num_tokens - chunk.start, 0) : first + len(chunk.token_ids)] -= surplus
            skipped += surplus
        first += len(chunk.token_ids)


@dataclass(frozen=True)
class StepImages:
    tokens: Tensor  # int64: which of the step's are an image's
    embeddings: Tensor | None  # of those; None on a pipeline's later stages
    ahead: Tensor | None  # as Batch has it
    stand_in: int | None

    def inserting(self, embed: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
        def embed_with_images(batch: Batch) -> Tensor:
            if self.embeddings is None:
                return embed(batch)
            if self.stand_in is not None:
                batch.token_ids.index_fill_(0, self.tokens, self.stand_in)
            return embed(batch).index_copy_(0, self.tokens, self.embeddings)

        return embed_with_images


@dataclass(frozen=True)
class Sight:
    """Only the first rank has the tower. It runs when a step first needs an image, so never for a cached prefix."""

    tower: Callable[[Image], Tensor] | None
    config: ModelConfig
    stand_in: int | None
    kernels: Kernels
    peers: Peers
    _kept: Recent[Tensor] = field(default_factory=lambda: Recent(KEPT_BYTES, lambda each: each.nbytes))

    def forget(self) -> None:
        self._kept.clear()

    def images_of(self, plan: Plan) -> StepImages | None:
        if not (runs := list(_runs(plan.chunks))):
            return None
        device, ahead = self.kernels.device, None
        tokens = np.concatenate([run.first + np.arange(len(run.own)) for run in runs])
        if self.config.looks_ahead:  # the scheduler has ended no chunk within an image
            counts = np.zeros(plan.num_tokens, np.int32)
            counts[tokens] = np.concatenate([np.arange(len(run.own))[::-1] for run in runs])
            ahead = upload(counts, np.int32, device)
        embeddings = self._embeddings(runs) if self.peers.stages.is_first else None
        return StepImages(upload(tokens, np.int64, device), embeddings, ahead, self.stand_in)

    def _embeddings(self, runs: list[_Run]) -> Tensor:
        lengths = [len(run.own) for run in runs]
        embeddings = torch.empty(
            sum(lengths), self.config.hidden_size, dtype=self.kernels.activation_dtype, device=self.kernels.device
        )
        if self.tower is not None:
            for (image, own, _), rows in zip(runs, torch.split(embeddings, lengths), strict=True):
                if (whole := self._kept.get(image.digest)) is None:
                    self._kept.put(image.digest, whole := self.tower(image))
                rows.copy_(whole[own.start : own.stop])
        self.peers.shards.copy_first(embeddings)
        return embeddings
