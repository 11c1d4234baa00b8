"""Turns a checkpoint's tensors into layers. Every tensor must be used, and every layer must find its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module

import torch
from torch import Tensor

from tokenmill.config.model import Activation, ModelConfig
from tokenmill.errors import ModelError
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.linear import Embedding, Linear
from tokenmill.layers.rotary import Rotary
from tokenmill.logs import logger
from tokenmill.weights.checkpoint import Checkpoint


def load_model(config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, rotary: Rotary | None) -> Decoder:
    family = import_module(f"tokenmill.models.{config.family}")
    model: Decoder = family.build(config, Weights(checkpoint, kernels, rotary))
    if left_over := [name for name in checkpoint.unread() if not name.endswith(family.UNUSED)]:
        raise ModelError(
            f"The checkpoint holds {len(left_over)} tensors that a {config.family} model with this config.json has no "
            f"place for, such as {left_over[0]!r}; check that the config and the weights belong together."
        )
    return model


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint below a prefix: `weights / "layers" / 3` is the part below "layers.3."."""

    checkpoint: Checkpoint
    kernels: Kernels
    rotary: Rotary | None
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
        matrices = [
            self._read(f"{name}.weight", inputs, size).T if transposed else self._read(f"{name}.weight", size, inputs)
            for name, size in outputs.items()
        ]
        biases = self._stack([self._read(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return Linear(self.kernels, self.kernels.pack(self._stack(matrices), biases, gated=gated), norm, activation)

    def embedding(self, name: str, rows: int, size: int, *, skipped_rows: int = 0) -> Embedding:
        table = self._read(f"{name}.weight", skipped_rows + rows, size)
        return Embedding(self.kernels, self.kernels.pack(table[skipped_rows:]))

    def vocabulary(
        self, name: str, config: ModelConfig, *, size: int | None = None, head_bias: bool = False
    ) -> tuple[Embedding, Matrix]:
        """The token embedding `name`, and lm_head's matrix. Where they are tied, a checkpoint may hold either."""
        root, shape = replace(self, prefix=""), (config.vocab_size, size or config.hidden_size)
        has_head = "lm_head.weight" in self.checkpoint.names
        head = root._read("lm_head.weight", *shape) if has_head or not config.tie_word_embeddings else None
        if (
            head is not None
            and config.tie_word_embeddings
            and f"{self.prefix}{name}.weight" not in self.checkpoint.names
        ):
            table = head
        else:
            table = self._read(f"{name}.weight", *shape)
        tied = config.tie_word_embeddings and (head is None or head is table or torch.equal(head, table))
        if config.tie_word_embeddings and not tied:
            logger.warning(
                "config.json ties lm_head to the embeddings, but their weights differ: using both as stored."
            )
        bias = root._read("lm_head.bias", config.vocab_size) if head_bias else None
        matrix = self.kernels.pack(table if head is None else head, bias)
        return Embedding(self.kernels, replace(matrix, bias=None) if tied else self.kernels.pack(table)), matrix

    def rms_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self._vector(self._read(f"{name}.weight", size)), eps)

    def layer_norm(self, name: str, size: int, eps: float, *, affine: bool = True) -> Norm:
        if not affine:
            return Norm(self._vector(torch.ones(size)), eps, centered=True)
        gain, bias = (self._vector(self._read(f"{name}.{part}", size)) for part in ("weight", "bias"))
        return Norm(gain, eps, bias, centered=True)

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(self.prefix + name, shape)

    def _stack(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat([part.to(self.kernels.device) for part in parts])

    def _vector(self, values: Tensor) -> Tensor:
        return values.to(self.kernels.device, self.kernels.activation_dtype, copy=True)
