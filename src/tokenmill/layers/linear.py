"""Layers that are one matrix. `routing` says which adapter each token uses, and is None where none has any."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Adapters, AdapterSlots, Matrix, Norm, Routing


@dataclass(frozen=True)
class Linear:
    """A matrix together with the norm before it and the activation after it, which the kernels may fuse."""

    kernels: Kernels
    matrix: Matrix
    norm: Norm | None = None
    activation: Activation | None = None
    slots: AdapterSlots | None = None

    def __call__(self, x: Tensor, routing: Routing | None, *, add_to: Tensor | None = None) -> Tensor:
        matrix, adapters = self.matrix, _adapters(self.slots, routing)
        if x.is_cuda and matrix.data.is_cpu:  # see weights/offload.py
            matrix = replace(matrix, data=matrix.data.to(x.device, non_blocking=True))
        return self.kernels.linear(
            x, matrix, norm=self.norm, activation=self.activation, residual=add_to, adapters=adapters
        )

    def as_term(self) -> "Linear":
        """Without the sum over shards, if it ends in one, for a caller that adds more terms first."""
        return self


@dataclass(frozen=True)
class Embedding:
    kernels: Kernels
    table: Matrix
    slots: AdapterSlots | None = None

    def __call__(self, ids: Tensor, routing: Routing | None = None) -> Tensor:
        return self.kernels.embed(self.table, ids, _adapters(self.slots, routing))


@dataclass(frozen=True)
class Head:
    """Hidden states to float32 logits."""

    kernels: Kernels
    matrix: Matrix
    norm: Norm | None = None
    slots: AdapterSlots | None = None
    soft_cap: float | None = None

    def __call__(self, hidden: Tensor, routing: Routing | None) -> Tensor:
        logits = self.kernels.logits(hidden, self.matrix, norm=self.norm, adapters=_adapters(self.slots, routing))
        return logits if self.soft_cap is None else self.kernels.scale(logits, 1.0, soft_cap=self.soft_cap)

    def after(self, norm: Norm | None, *, soft_cap: float | None = None) -> "Head":
        return replace(self, norm=norm, soft_cap=soft_cap)


@dataclass(frozen=True)
class StatesHead(Head):
    """In a model that pools, the head stops before its matrix, and gives the last hidden states."""

    def __call__(self, hidden: Tensor, routing: Routing | None) -> Tensor:
        return hidden if self.norm is None else self.kernels.normalize(hidden, self.norm)


def _adapters(slots: AdapterSlots | None, routing: Routing | None) -> Adapters | None:
    return None if slots is None or routing is None else Adapters(slots, routing)
