"""Layers that are one matrix."""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Matrix, Norm


@dataclass(frozen=True)
class Linear:
    """A matrix together with the norm before it and the activation after it, which the kernels may fuse."""

    kernels: Kernels
    matrix: Matrix
    norm: Norm | None = None
    activation: Activation | None = None

    def __call__(self, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        return self.kernels.linear(x, self.matrix, norm=self.norm, activation=self.activation, residual=add_to)


@dataclass(frozen=True)
class Embedding:
    kernels: Kernels
    table: Matrix

    def __call__(self, ids: Tensor) -> Tensor:
        return self.kernels.embed(self.table, ids)


@dataclass(frozen=True)
class Head:
    """Hidden states to float32 logits."""

    kernels: Kernels
    matrix: Matrix
    norm: Norm | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.matrix, norm=self.norm)
