"""Attention, the MLP, and the ways in which a decoder layer joins them.

`hidden` is the residual stream, [tokens, hidden size]. A block adds its result to `add_to` in place, if given.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, Batch, DeltaSpec, Experts, KVCache, Norm, States
from tokenmill.layers.linear import Linear

Memory = Any  # what a layer's attention keeps between steps: a KVCache, or for a Recurrence its States


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    qkv: Linear
    spec: AttentionSpec
    output: Linear

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        attended = self.kernels.attend(self.qkv(x, batch.routing), self.spec, cache, batch)
        return self.output(attended, batch.routing, add_to=add_to)


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet, in the place of attention."""

    kernels: Kernels
    qkvz: Linear
    steps: Linear  # a matrix of its own, since it stays in 16 bits where the other is quantised
    spec: DeltaSpec
    output: Linear

    def __call__(self, x: Tensor, states: States, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        qkvz, steps = self.qkvz(x, batch.routing), self.steps(x, batch.routing)
        return self.output(self.kernels.recur(qkvz, steps, self.spec, states, batch), batch.routing, add_to=add_to)


class FeedForward(Protocol):
    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor: ...


@dataclass(frozen=True)
class Mlp:
    up: Linear  # with its activation, and its gates if it has any
    down: Linear

    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        return self.down(self.up(x, batch.routing), batch.routing, add_to=add_to)


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token takes, weighted by the sigmoid of one score."""

    score: Linear
    up: Linear
    down: Linear  # of a shard, only its term: the mixture sums all its experts at once


@dataclass(frozen=True)
class Mixture:
    """Experts, in the place of an MLP."""

    kernels: Kernels
    experts: Experts
    norm: Norm
    shared: SharedExpert | None = None

    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        kernels, shared, routing = self.kernels, self.shared, batch.routing
        if shared is None:
            return kernels.mix_experts(x, self.experts, batch, norm=self.norm, residual=add_to)
        inner = kernels.multiply(shared.up(x, routing), shared.score(x, routing), range(1), sigmoid=True)
        routed = kernels.mix_experts(x, self.experts, batch, norm=self.norm, residual=add_to)  # may overwrite x
        return shared.down(inner, routing, add_to=routed)


@dataclass(frozen=True)
class MlpAndMixture:
    """Both read the same input, and each result is normalised before they are added."""

    kernels: Kernels
    mlp: Mlp
    mlp_norm: Norm
    mixture: Mixture
    mixture_norm: Norm

    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        assert add_to is None
        dense = self.kernels.normalize(self.mlp(x, batch, add_to=None), self.mlp_norm)
        return self.kernels.add_normalized(dense, self.mixture(x, batch, add_to=None), self.mixture_norm)


@dataclass(frozen=True)
class DecoderLayer:
    """Attention, then the MLP. Each has within it the norm that comes before it."""

    attention: Attention | Recurrence
    mlp: FeedForward

    def __call__(self, hidden: Tensor, cache: Memory, batch: Batch) -> Tensor:
        hidden = self.attention(hidden, cache, batch, add_to=hidden)
        return self.mlp(hidden, batch, add_to=hidden)


@dataclass(frozen=True)
class ParallelLayer(DecoderLayer):
    """Attention and the MLP both read the same normalised input."""

    kernels: Kernels
    norm: Norm

    def __call__(self, hidden: Tensor, cache: Memory, batch: Batch) -> Tensor:
        x = self.kernels.normalize(hidden, self.norm)
        return self.mlp(x, batch, add_to=self.attention(x, cache, batch, add_to=hidden))


@dataclass(frozen=True)
class PostNormLayer(DecoderLayer):
    """The residual stream itself is normalised after each block."""

    kernels: Kernels
    attention_norm: Norm
    mlp_norm: Norm

    def __call__(self, hidden: Tensor, cache: Memory, batch: Batch) -> Tensor:
        hidden = self.kernels.normalize(self.attention(hidden, cache, batch, add_to=hidden), self.attention_norm)
        return self.kernels.normalize(self.mlp(hidden, batch, add_to=hidden), self.mlp_norm)


@dataclass(frozen=True)
class SandwichLayer(DecoderLayer):
    """Each block's result is normalised too, before it joins the residual stream."""

    kernels: Kernels
    attention_norm: Norm
    mlp_norm: Norm
    factor: float = 1.0  # of the whole stream, at the end

    def __call__(self, hidden: Tensor, cache: Memory, batch: Batch) -> Tensor:
        attended = self.attention(hidden, cache, batch, add_to=None)
        hidden = self.kernels.add_normalized(hidden, attended, self.attention_norm)
        return self.kernels.add_normalized(
            hidden, self.mlp(hidden, batch, add_to=None), self.mlp_norm, factor=self.factor
        )
