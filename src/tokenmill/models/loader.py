"""Turns a checkpoint's tensors into layers. Every tensor must be used, and every layer must find its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module

import torch
from torch import Tensor

from tokenmill.config.model import Activation, ModelConfig
from tokenmill.errors import ModelError
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AdapterSlots, Matrix, Norm
from tokenmill.kernels.quantised import Quantised
from tokenmill.layers.adapters import AdapterBank
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.linear import Embedding, Head, Linear
from tokenmill.layers.rotary import Rotary
from tokenmill.logs import logger
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.quantised.on_load import as_configured
from tokenmill.weights.quantised.stacking import stack


def load_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    kernels: Kernels,
    rotary: Rotary | None,
    bank: AdapterBank | None = None,
) -> Decoder:
    family = import_module(f"tokenmill.models.{config.family}")
    model: Decoder = family.build(config, Weights(config, checkpoint, kernels, rotary, bank))
    if left_over := [name for name in checkpoint.unread() if not name.endswith(family.UNUSED)]:
        raise ModelError(
            f"The checkpoint holds {len(left_over)} tensors that a {config.family} model with this config.json has no "
            f"place for, such as {left_over[0]!r}; check that the config and the weights belong together."
        )
    return model


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint below a prefix: `weights / "layers" / 3` is the part below "layers.3."."""

    config: ModelConfig
    checkpoint: Checkpoint
    kernels: Kernels
    rotary: Rotary | None
    bank: AdapterBank | None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def below_optional(self, name: str) -> "Weights":
        """Skips a prefix that checkpoints saved without their head do not have."""
        below = self / name
        return below if any(tensor.startswith(below.prefix) for tensor in self.checkpoint.names) else self

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
    ) -> Linear:
        """One layer from the named modules, each with its number of outputs, stacked in that order."""
        read, device = self.checkpoint.read_matrix, self.kernels.device
        parts = [read(self.prefix + name, size, inputs, transposed=transposed) for name, size in outputs.items()]
        weight = as_configured(stack(parts, device), self.config, device)
        biases = torch.cat([self._read(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        matrix = self.kernels.pack(weight, biases, gated=gated)
        return Linear(self.kernels, matrix, norm, activation, self._slots(matrix, outputs, transposed=transposed))

    def embedding(self, name: str, rows: int, size: int, *, skipped_rows: int = 0) -> Embedding:
        table = self._read(f"{name}.weight", skipped_rows + rows, size)
        return Embedding(self.kernels, self.kernels.pack(table[skipped_rows:]))

    def vocabulary(
        self, name: str, config: ModelConfig, *, size: int | None = None, head_bias: bool = False
    ) -> tuple[Embedding, Head]:
        """The token embedding `name`, and lm_head. Where they are tied, a checkpoint may hold either."""
        root, shape = replace(self, prefix=""), (config.vocab_size, size or config.hidden_size)
        has_head = self.checkpoint.has_matrix("lm_head")
        head = self.checkpoint.read_matrix("lm_head", *shape) if has_head or not config.tie_word_embeddings else None
        if head is not None and config.tie_word_embeddings and not self.checkpoint.has_matrix(self.prefix + name):
            table = head
        else:
            table = self._read(f"{name}.weight", *shape)
        tied = config.tie_word_embeddings and (head is None or head is table or _are_equal(head, table))
        if config.tie_word_embeddings and not tied:
            logger.warning(
                "config.json ties lm_head to the embeddings, but their weights differ: using both as stored."
            )
        bias = root._read("lm_head.bias", config.vocab_size) if head_bias else None
        matrix = self.kernels.pack(
            as_configured(table if head is None else head, config, self.kernels.device, is_head=True), bias
        )
        packed_table = replace(matrix, bias=None) if tied else self.kernels.pack(table)
        return (
            Embedding(self.kernels, packed_table, self._slots(packed_table, {name: shape[1]}, table=True)),
            Head(self.kernels, matrix, slots=root._slots(matrix, {"lm_head": config.vocab_size})),
        )

    def rms_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self._vector(self._read(f"{name}.weight", size)), eps)

    def layer_norm(self, name: str, size: int, eps: float, *, affine: bool = True) -> Norm:
        if not affine:
            return Norm(self._vector(torch.ones(size)), eps, centered=True)
        gain, bias = (self._vector(self._read(f"{name}.{part}", size)) for part in ("weight", "bias"))
        return Norm(gain, eps, bias, centered=True)

    def _slots(self, matrix: Matrix, outputs: Mapping[str, int], **kind: bool) -> AdapterSlots | None:
        if self.bank is None:
            return None
        return self.bank.allocate(matrix, {self.prefix + name: size for name, size in outputs.items()}, **kind)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(self.prefix + name, shape)

    def _vector(self, values: Tensor) -> Tensor:
        return values.to(self.kernels.device, self.kernels.activation_dtype, copy=True)


def _are_equal(first: Tensor | Quantised, second: Tensor | Quantised) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
