"""A transformers model as the runner sees it. A step's tokens pass through it as one sequence, with their positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache, Routing
from tokenmill.layers.decoder import Decoder
from tokenmill.models.borrowed.step import UNMASKED, Attend, AttentionCall, stepping, use_attention
from tokenmill.models.borrowed.survey import Survey


@dataclass(frozen=True, kw_only=True)
class BorrowedDecoder(Decoder):
    """Its only seam is before the head, so it cannot be cut into stages."""

    theirs: "TheirModel"

    @classmethod
    def of(cls, theirs: "TheirModel") -> "BorrowedDecoder":
        return cls(_no_seam, (), theirs.logits, can_be_recorded=False, theirs=theirs)

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return self.theirs.survey.specs

    def forward(self, batches: Sequence[Batch], caches: Sequence[KVCache]) -> Tensor:
        theirs, first, layers = self.theirs, batches[0], zip(self.attention_specs, caches, batches, strict=True)
        return theirs.states(
            first.token_ids, first.positions, lambda call: theirs.attend(call, *next(layers)), first.routing
        )


def _no_seam(batch: Batch) -> Tensor:
    raise NotImplementedError("transformers embeds the tokens within its own forward")


@dataclass(frozen=True)
class TheirModel:
    model: Any
    survey: Survey
    kernels: Kernels

    def states(
        self, token_ids: Tensor, positions: Tensor | None, attend: Attend, routing: Routing | None = None
    ) -> Tensor:
        """With no positions, the model numbers the tokens itself."""
        with stepping(attend, routing):
            inputs = {"input_ids": token_ids.long()[None]}
            inputs |= {} if positions is None else {"position_ids": positions.long()[None]}
            hidden: Tensor = self.survey.body(**inputs, use_cache=False).last_hidden_state[0]
        return hidden.to(self.kernels.activation_dtype).contiguous()

    def logits(self, hidden: Tensor, routing: Routing | None) -> Tensor:
        """The model's own forward with its body's result given, so that every scale and cap of its head applies."""
        body = self.survey.body
        body.forward = lambda *_, **__: self.survey.body_result(last_hidden_state=hidden[None])
        try:
            with stepping(routing=routing):
                token_ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
                logits: Tensor = self.model(input_ids=token_ids, use_cache=False).logits[0]
        finally:
            del body.forward
        return logits.float().contiguous()

    def eager_logits(self, token_ids: Sequence[int]) -> Tensor:
        """Of one sequence, with transformers' own attention, masks and positions."""
        use_attention(self.model, "eager")
        try:
            with stepping():
                inputs = torch.tensor([token_ids], device=self.kernels.device)
                logits: Tensor = self.model(input_ids=inputs, use_cache=False).logits[0]
        finally:
            use_attention(self.model, UNMASKED)
        return logits.float()

    def attend(self, call: AttentionCall, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        size, tokens = spec.head_size, call.query.shape[2]
        parts = [each[0].transpose(0, 1) for each in (call.query, call.key, call.value)]
        parts = [each if each.shape[2] == size else F.pad(each, (0, size - each.shape[2])) for each in parts]
        qkv = torch.cat(parts, dim=1).to(self.kernels.activation_dtype).reshape(tokens, -1).contiguous()
        attended = self.kernels.attend(qkv, spec, cache, batch).view(1, tokens, spec.num_heads, size)
        return attended[..., : call.value.shape[3]].to(call.value.dtype).contiguous()
