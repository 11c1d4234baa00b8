"""Attention, the MLP, and the ways in which a decoder layer joins them.

`hidden` is the residual stream, [tokens, hidden size]. Each block adds its result to it in place.
"""

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache, Norm, Routing
from tokenmill.layers.linear import Linear


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    qkv: Linear
    spec: AttentionSpec
    output: Linear

    def __call__(self, x: Tensor, cache: KVCache, batch: Batch, *, add_to: Tensor) -> Tensor:
        attended = self.kernels.attend(self.qkv(x, batch.routing), self.spec, cache, batch)
        return self.output(attended, batch.routing, add_to=add_to)


@dataclass(frozen=True)
class Mlp:
    up: Linear  # with its activation, and its gates if it has any
    down: Linear

    def __call__(self, x: Tensor, routing: Routing | None, *, add_to: Tensor) -> Tensor:
        return self.down(self.up(x, routing), routing, add_to=add_to)


@dataclass(frozen=True)
class DecoderLayer:
    """Attention, then the MLP. Their norms are those of `attention.qkv` and `mlp.up`."""

    attention: Attention
    mlp: Mlp

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        hidden = self.attention(hidden, cache, batch, add_to=hidden)
        return self.mlp(hidden, batch.routing, add_to=hidden)


@dataclass(frozen=True)
class ParallelLayer(DecoderLayer):
    """Attention and the MLP both read the same normalised input."""

    kernels: Kernels
    norm: Norm

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        x = self.kernels.normalize(hidden, self.norm)
        return self.mlp(x, batch.routing, add_to=self.attention(x, cache, batch, add_to=hidden))


@dataclass(frozen=True)
class PostNormLayer(DecoderLayer):
    """The residual stream itself is normalised after each block."""

    kernels: Kernels
    attention_norm: Norm
    mlp_norm: Norm

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        hidden = self.kernels.normalize(self.attention(hidden, cache, batch, add_to=hidden), self.attention_norm)
        return self.kernels.normalize(self.mlp(hidden, batch.routing, add_to=hidden), self.mlp_norm)
