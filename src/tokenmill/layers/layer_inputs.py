"""Gemma 4's per-layer inputs: each token brings a short vector for every layer, which gates one more small block."""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Batch, Norm
from tokenmill.layers.blocks import Memory, SandwichLayer
from tokenmill.layers.linear import Embedding, Linear


@dataclass
class LayerInputs:
    """All layers' at once. They come from the first layer's input, so that they follow whatever replaced its rows."""

    kernels: Kernels
    table: Embedding
    table_factor: float
    projection: Linear
    norm: Norm  # over each layer's part
    _of_step: Tensor | None = None  # from the first layer of a step to its last

    def for_layer(self, columns: range, embedded: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers * size]. Layers ask in order, before they change the stream."""
        if columns.start == 0:
            rows = self.kernels.scale(self.table(batch.token_ids), self.table_factor)
            projected = self.projection(embedded, batch.routing)
            self._of_step = self.kernels.add_normalized(rows, projected, self.norm, factor=0.5**0.5)
        inputs = self._of_step
        assert inputs is not None
        if columns.stop == inputs.shape[1]:
            self._of_step = None
        return inputs


@dataclass(frozen=True, kw_only=True)
class LayerWithInputs(SandwichLayer):
    inputs: LayerInputs
    columns: range  # its part of them
    gate: Linear
    projection: Linear
    norm: Norm
    last_factor: float

    def __call__(self, hidden: Tensor, cache: Memory, batch: Batch) -> Tensor:
        inputs = self.inputs.for_layer(self.columns, hidden, batch)
        hidden = super().__call__(hidden, cache, batch)
        gated = self.kernels.multiply(self.gate(hidden, batch.routing), inputs, self.columns)
        projected = self.projection(gated, batch.routing)
        return self.kernels.add_normalized(hidden, projected, self.norm, factor=self.last_factor)
