"""A model, or one rank's part of it, as the runner sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, DeltaSpec, Routing
from tokenmill.layers.blocks import DecoderLayer
from tokenmill.layers.rotary import Rotary


@dataclass(frozen=True)
class Decoder:
    """`embed`, a range of layers, and `logits`: whatever needs to come between them attaches at those seams."""

    embed: Callable[[Batch], Tensor]  # to [tokens, hidden size]
    layers: Sequence[DecoderLayer]
    logits: Callable[[Tensor, Routing | None], Tensor]  # rows of hidden states to float32 [rows, vocabulary]
    rotary: Rotary | None = None
    can_be_recorded: bool = True  # on its device

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """Of the layers that attend."""
        return [spec for spec in self._specs if isinstance(spec, AttentionSpec)]

    @property
    def delta_specs(self) -> list[DeltaSpec]:
        """Of the others, which are recurrent."""
        return [spec for spec in self._specs if isinstance(spec, DeltaSpec)]

    @property
    def _specs(self) -> list[AttentionSpec | DeltaSpec]:
        return [layer.attention.spec for layer in self.layers]

    def forward(self, batches: Sequence[Batch], caches: Sequence[Any]) -> Tensor:
        """Each layer has a batch, and a KVCache or its States. The batches differ only in where they find blocks."""
        hidden = self.embed(batches[0])
        for layer, cache, batch in zip(self.layers, caches, batches, strict=True):
            hidden = layer(hidden, cache, batch)
        return hidden
