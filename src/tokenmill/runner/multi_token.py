"""A runner whose model drafts with its own multi-token head. Neither states nor drafts pass through the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.config.multi_token import head_shape
from tokenmill.kernels.operands import Batch
from tokenmill.layers.multi_token import MultiTokenHead
from tokenmill.parallel import Group
from tokenmill.plan import Chunk, Plan
from tokenmill.runner.images import StepImages
from tokenmill.runner.inputs import BodyShape
from tokenmill.runner.runner import BegunStep, Runner, StepInFlight
from tokenmill.runner.speculative import DraftingRunner
from tokenmill.runner.transfer import upload_into


class FollowedRunner(Runner):
    """The model's. It keeps every token's hidden state until the step has drawn, so that the head can read both."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hidden = self.picked.new_zeros(self._max_tokens, self.picked.shape[1])
        self._next_ids = self.drawn.new_zeros(self._max_tokens)

    def follow(self, plan: Plan, head: "HeadRunner") -> None:
        """After the latest step's draws, and with its batch, which is still on the device."""
        assert plan.next_ids is not None
        shape, images = self._sent

        def part() -> None:
            batch, sampled_tokens = self._inputs.batch(shape)
            next_ids = self._next_ids[: shape.tokens]
            self.kernels.fill_pending(next_ids, self.drawn)
            (batch,) = self._inputs.for_groups(replace(batch, token_ids=next_ids, routing=None))
            head.read(batch, self._hidden[: shape.tokens], sampled_tokens)

        with self.kernels.active():
            upload_into(self._next_ids, np.frombuffer(plan.next_ids, np.int32))
            self._recorder_for(images).run(("following", shape), plan.num_tokens, part)

    def _send(self, plan: Plan, drawing: Sequence[Chunk], rows: int) -> tuple[BodyShape, StepImages | None]:
        self._sent: tuple[BodyShape, StepImages | None] = super()._send(plan, drawing, rows)
        return self._sent

    def _forward(self, batch: Batch, images: StepImages | None = None) -> Tensor:
        hidden = super()._forward(batch, images)
        self._keep_rows(hidden, self._hidden)
        return hidden


class HeadRunner(Runner):
    """Its own steps are for drafts: each chunk is one pending token, at the position of the state that drew it."""

    def __init__(
        self, head: MultiTokenHead, config: ModelConfig, target: Runner, cache_dtype: torch.dtype, shards: Group
    ) -> None:
        self._head = head
        # Row for row with the target's `drawn`: the state that made each draw, and then each draft.
        self.states = target.picked.new_zeros(len(target.drawn), config.hidden_size)
        self._rows = torch.zeros_like(target.drawn)
        self._taken = torch.zeros_like(self.states)
        model, limits = head.as_decoder(self._taken), target.limits.for_head()
        super().__init__(model, head_shape(config), target.kernels, limits, cache_dtype, shards, target.drawn)
        self.is_recording = target.is_recording

    def read(self, batch: Batch, hidden: Tensor, sampled_tokens: Tensor) -> None:
        """Stores its keys and values for one of the model's steps, for which the layer's MLP is not needed."""
        head, states = self._head, self.kernels.normalize(hidden, self._head.model_norm)
        self.kernels.take_rows(states, sampled_tokens, self.states[: len(sampled_tokens)])
        head.layer.attention(head.join(batch, states), self._caches[0], batch, add_to=None)  # type: ignore[arg-type]

    def _send(self, plan: Plan, drawing: Sequence[Chunk], rows: int) -> tuple[BodyShape, StepImages | None]:
        """A draft lies one position further on than a chunk's usual draw, and must have the noise of that one."""
        upload_into(self._rows, np.array([-1 - chunk.token_ids[0] for chunk in plan.chunks], np.int32))
        return super()._send(plan, [chunk._replace(start=chunk.start + 1) for chunk in drawing], rows)

    def _forward(self, batch: Batch, images: StepImages | None = None) -> Tensor:
        count = len(batch.token_ids)
        self.kernels.take_rows(self.states, self._rows[:count], self._taken[:count])
        return self.kernels.normalize(super()._forward(batch), self._head.norm)


class SelfDraftingRunner(DraftingRunner):
    target: FollowedRunner
    draft: HeadRunner

    def begin(self, plan: Plan) -> BegunStep:
        return _FollowedStep(**vars(super().begin(plan)), follow=partial(self.target.follow, plan, self.draft))

    def _keep(self, draws: Tensor, first: int) -> None:
        super()._keep(draws, first)
        self.draft.states[first : first + len(draws)].copy_(self.draft.picked[: len(draws)])


@dataclass(kw_only=True)
class _FollowedStep(BegunStep):
    follow: Callable[[], None]

    def finish(self) -> StepInFlight:
        """The draws leave for the host first, so that it plans while the head reads."""
        step = super().finish()
        self.follow()
        return step
