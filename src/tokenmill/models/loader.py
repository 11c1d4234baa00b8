"""Turns a checkpoint's tensors into layers. Every tensor must be used, and every layer must find its tensors.

Every rank walks the whole model, so all make the same checks, but reads only its own stage and shard.
Whatever a layer keeps is made within `checkpoint.derive`, so that other weights can replace it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tokenmill.config.model import Activation, ModelConfig
from tokenmill.config.parallel import stage_layers
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AdapterSlots, Matrix, Norm
from tokenmill.kernels.quantised import Quantised
from tokenmill.layers.adapters import AdapterBank, Target
from tokenmill.layers.axis import Axis
from tokenmill.layers.blocks import DecoderLayer
from tokenmill.layers.linear import Embedding, Head, Linear, StatesHead
from tokenmill.layers.rotary import Rotary
from tokenmill.layers.sharded import ReorderedLinear, ShardedEmbedding, ShardedHead, SummedLinear
from tokenmill.logs import logger
from tokenmill.parallel import Peers
from tokenmill.weights.ledger import NotedCheckpoint
from tokenmill.weights.offload import Offload
from tokenmill.weights.quantised.on_load import as_configured, read_as_configured
from tokenmill.weights.quantised.stacking import dense, stack
from tokenmill.weights.window import Window

NOT_HELD = Matrix(torch.empty(0), 0, 0)  # in the place of another stage's matrix
Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint below a prefix: `weights / "self_attn"` is the part below "self_attn.".

    A size that is given as `queries`, `keys` or `inner` is cut among the shards. One that is a number is whole on each.
    """

    config: ModelConfig
    checkpoint: NotedCheckpoint
    kernels: Kernels
    rotary: Rotary | None
    bank: AdapterBank | None
    peers: Peers
    offload: Offload
    prefix: str = ""
    is_held: bool = True  # by this stage

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def queries(self) -> Axis:
        return Axis.of_heads(self.config.num_heads, self.config.head_size, self.peers.shards)

    @property
    def keys(self) -> Axis:
        """And values."""
        return Axis.of_heads(self.config.num_kv_heads, self.config.head_size, self.peers.shards)

    @property
    def inner(self) -> Axis:
        """Of the MLP."""
        return Axis.shared_out(self.config.intermediate_size, self.peers.shards)

    def below_optional(self, name: str) -> "Weights":
        """Skips a prefix that checkpoints saved without their head do not have."""
        below = self / name
        return below if any(tensor.startswith(below.prefix) for tensor in self.checkpoint.names) else self

    def layers(self, name: str, build: Callable[[int, "Weights"], DecoderLayer]) -> list[DecoderLayer]:
        """This stage's. `build` gets a layer's number and its weights, whose config has that layer's sizes."""
        count, stages = self.config.num_layers, self.peers.stages
        held = stage_layers(count, stages.size, stages.index)
        layers = [
            build(index, replace(self / name / index, config=self.config.of_layer(index), is_held=index in held))
            for index in range(count)
        ]
        return layers[held.start : held.stop]

    def linear(
        self,
        outputs: Mapping[str, int | Axis],
        inputs: int | Axis,
        *,
        bias: bool,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
        in_floats: bool = False,
    ) -> Linear:
        """One layer from the named modules, each with its outputs, stacked in that order.

        `in_floats` is for a matrix of a few rows, which gains nothing from being quantised.
        """
        rows, columns = {name: self.held(size) for name, size in outputs.items()}, Axis.of(inputs)
        device, shards = self.kernels.device, self.peers.shards
        assert columns.is_whole or (norm is None and activation is None)

        def pack() -> tuple[Matrix, Tensor | None]:
            parts = [part for name, axis in rows.items() for part in self.read_matrix(name, axis, columns, transposed)]
            biases = torch.cat([self.read(f"{name}.bias", axis) for name, axis in rows.items()]) if bias else None
            weight, order = stack([dense(part) for part in parts] if in_floats else parts, device), None
            if not columns.is_whole:
                biases = biases if shards.is_first else None
                if isinstance(weight, Quantised) and weight.order is not None:
                    order, weight = weight.order.clone(), replace(weight, order=None)
            weight = weight if in_floats else as_configured(weight, self.config, device)
            return self._pack(weight, biases, gated=gated), order

        matrix, order = self.checkpoint.derive(pack)
        if not in_floats:
            self.offload.offer(matrix, "product")
        target = partial(Target, inputs=columns, is_transposed=transposed, order=None if order is None else order.cpu())
        slots = self._slots(matrix, {name: target(axis) for name, axis in rows.items()})
        if columns.is_whole:
            return Linear(self.kernels, matrix, norm, activation, slots)
        if order is None:
            return SummedLinear(self.kernels, matrix, slots=slots, shards=shards)
        return ReorderedLinear(self.kernels, matrix, slots=slots, shards=shards, widths=columns.widths, order=order)

    def embedding(self, name: str, rows: int, size: int, *, skipped_rows: int = 0) -> Embedding:
        read = partial(self.read, f"{name}.weight", skipped_rows + rows, size)
        return Embedding(self.kernels, self.checkpoint.derive(lambda: self.kernels.pack(read()[skipped_rows:])))

    def shared_out_embedding(self, name: str, rows: int, size: int) -> Embedding:
        """For a table as large as a vocabulary, of which each shard holds some rows."""
        shards = self.peers.shards
        tokens = Axis.shared_out(rows, shards)
        table = self._table(name, tokens, size)
        if shards.size == 1:
            return Embedding(self.kernels, table)
        return ShardedEmbedding(self.kernels, table, shards=shards, rows=tokens.held[0])

    def vocabulary(self, name: str, *, size: int | None = None, head_bias: bool = False) -> tuple[Embedding, Head]:
        """The token embedding `name`, for the first stage, and lm_head, for the last."""
        shards, stages = self.peers.shards, self.peers.stages
        tokens, width = Axis.shared_out(self.config.vocab_size, shards), Axis.of(size or self.config.hidden_size)
        first, last = replace(self, is_held=stages.is_first), replace(self, prefix="", is_held=stages.is_last)
        table_rows, head_rows = first.held(tokens), last.held(tokens)
        if self.config.pooler is not None:
            table, head = self._table(name, table_rows, width.size), None
        elif self.config.tie_word_embeddings:
            needed = table_rows if stages.is_first else head_rows
            table, head = self.checkpoint.derive(partial(self._tied_matrices, name, needed, width, head_bias))
            if table.data is head.data:
                self.checkpoint.note_tie(f"{self.prefix}{name}.weight", "lm_head.weight")
        else:
            read = partial(last.read_matrix, "lm_head", head_rows, width)
            head = self.checkpoint.derive(lambda: self._head(read()[0], head_rows, head_bias))
            table = self._table(name, table_rows, width.size)
        table_slots = first._slots(table, {name: Target(width, table_rows, is_table=True)})
        embedding = Embedding(self.kernels, table, table_slots)
        if shards.size > 1:
            embedding = ShardedEmbedding(self.kernels, table, table_slots, shards=shards, rows=tokens.held[0])
        if head is None:
            return embedding, StatesHead(self.kernels, table)
        head_slots = last._slots(head, {"lm_head": Target(head_rows, width)})
        if shards.size == 1:
            return embedding, Head(self.kernels, head, slots=head_slots)
        return embedding, ShardedHead(self.kernels, head, slots=head_slots, shards=shards, widths=tokens.widths)

    def rms_norm(self, name: str, size: int, eps: float, *, offset: float = 0.0) -> Norm:
        """Its gain is the stored weight plus `offset`."""
        return Norm(self.vector(f"{name}.weight", size, lambda gain: gain.float() + offset if offset else gain), eps)

    def layer_norm(self, name: str, size: int, eps: float, *, affine: bool = True) -> Norm:
        if not affine:
            return Norm(self._activations(torch.ones(size)), eps, centered=True)
        gain, bias = (self.vector(f"{name}.{part}", size) for part in ("weight", "bias"))
        return Norm(gain, eps, bias, centered=True)

    def vector(self, name: str, size: int, then: Change = lambda values: values) -> Tensor:
        """What `then` makes of the stored values, as activations."""
        return self.checkpoint.derive(lambda: self._activations(then(self.read(name, size))))

    def floats(self, name: str, rows: int | Axis, *columns: int, then: Change = lambda values: values) -> Tensor:
        """What `then` makes of a copy in float32, on the device."""
        read = partial(self.read, name, rows, *columns)
        return self.checkpoint.derive(lambda: then(read().to(self.kernels.device, torch.float32, copy=True)))

    def held(self, size: int | Axis) -> Axis:
        return Axis.of(size) if self.is_held else Axis.of(size).emptied()

    def read(self, name: str, rows: int | Axis, *columns: int) -> Tensor:
        axis, read = self.held(rows), partial(self.checkpoint.read, self.prefix + name)
        parts = [read((axis.size, *columns), None if axis.is_whole else run) for run in axis.held]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read_matrix(self, name: str, rows: Axis, columns: Axis, transposed: bool = False) -> list[Tensor | Quantised]:
        """One for each run of rows."""
        module = (self.prefix + name, rows.size, columns.size)
        if rows.is_whole and columns.is_whole:
            return [self.checkpoint.read_matrix(*module, transposed=transposed)]
        windows = [Window(run, columns.held[0] if run else range(0)) for run in rows.held]
        if columns.is_whole:
            return [self.checkpoint.read_matrix(*module, transposed=transposed, window=each) for each in windows]
        return [read_as_configured(self.checkpoint, self.config, *module, transposed=transposed, window=windows[0])]

    def _table(self, name: str, rows: Axis, size: int) -> Matrix:
        table = self.checkpoint.derive(lambda: self._pack(self.read(f"{name}.weight", rows, size)))
        self.offload.offer(table, "table")
        return table

    def _head(self, weight: Tensor | Quantised, rows: Axis, has_bias: bool) -> Matrix:
        bias = replace(self, prefix="").read("lm_head.bias", rows) if has_bias else None
        return self._pack(as_configured(weight, self.config, self.kernels.device, is_head=True), bias)

    def _tied_matrices(self, name: str, rows: Axis, width: Axis, head_bias: bool) -> tuple[Matrix, Matrix]:
        """The table and the head, of which a checkpoint may hold either."""
        head = None
        if self.checkpoint.has_matrix("lm_head"):
            (head,) = replace(self, prefix="").read_matrix("lm_head", rows, width)
        if head is not None and not self.checkpoint.has_matrix(self.prefix + name):
            table = head
        else:
            table = self.read(f"{name}.weight", rows, width.size)
        tied = head is None or head is table or _are_equal(head, table)
        if not tied and rows.num_held:
            logger.warning(
                "config.json ties lm_head to the embeddings, but their weights differ: using both as stored."
            )
        matrix = self._head(table if head is None else head, rows, head_bias)
        return replace(matrix, bias=None) if tied else self._pack(table), matrix

    def _slots(self, matrix: Matrix, targets: Mapping[str, Target]) -> AdapterSlots | None:
        if self.bank is None:
            return None
        return self.bank.allocate(matrix, {self.prefix + name: each for name, each in targets.items()})

    def _pack(self, weight: Tensor | Quantised, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self.kernels.pack(weight, bias, gated=gated) if weight.shape[0] else NOT_HELD

    def _activations(self, values: Tensor) -> Tensor:
        return values.to(self.kernels.device, self.kernels.activation_dtype, copy=True)


def _are_equal(first: Tensor | Quantised, second: Tensor | Quantised) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
