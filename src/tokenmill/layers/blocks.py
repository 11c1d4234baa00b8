"""Attention, the MLP, and the ways in which a decoder layer joins them.

`hidden` is the residual stream, [tokens, hidden size]. A block adds its result to `add_to` in place, if given.
"""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, Batch, Experts, KVCache, Norm
from tokenmill.layers.linear import Linear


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
class Mlp:
    up: Linear  # with its activation, and its gates if it has any
    down: Linear

    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        return self.down(self.up(x, batch.routing), batch.routing, add_to=add_to)


@dataclass(frozen=True)
class Mixture:
    """Experts, in the place of an MLP."""

    kernels: Kernels
    experts: Experts
    norm: Norm

    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        return self.kernels.mix_experts(x, self.experts, batch, norm=self.norm, residual=add_to)


@dataclass(frozen=True)
class DecoderLayer:
    """Attention, then the MLP. Each has within it the norm that comes before it."""

    attention: Attention
    mlp: Mlp | Mixture

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        hidden = self.attention(hidden, cache, batch, add_to=hidden)
        return self.mlp(hidden, batch, add_to=hidden)


@dataclass(frozen=True)
class ParallelLayer(DecoderLayer):
    """Attention and the MLP both read the same normalised input."""

    kernels: Kernels
    norm: Norm

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        x = self.kernels.normalize(hidden, self.norm)
        return self.mlp(x, batch, add_to=self.attention(x, cache, batch, add_to=hidden))


@dataclass(frozen=True)
class PostNormLayer(DecoderLayer):
    """The residual stream itself is normalised after each block."""

    kernels: Kernels
    attention_norm: Norm
    mlp_norm: Norm

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        hidden = self.kernels.normalize(self.attention(hidden, cache, batch, add_to=hidden), self.attention_norm)
        return self.kernels.normalize(self.mlp(hidden, batch, add_to=hidden), self.mlp_norm)


@dataclass(frozen=True)
class SandwichLayer(DecoderLayer):
    """Each block's result is normalised too, before it joins the residual stream."""

    kernels: Kernels
    attention_norm: Norm
    mlp_norm: Norm

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        attended = self.attention(hidden, cache, batch, add_to=None)
        hidden = self.kernels.add_normalized(hidden, attended, self.attention_norm)
        return self.kernels.add_normalized(hidden, self.mlp(hidden, batch, add_to=None), self.mlp_norm)
