"""Layers of which each rank holds a part, and which end in a collective.

A matrix that is cut along its outputs needs none: it is an ordinary Linear, whose outputs are the next one's inputs.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenmill.kernels.operands import Batch, Routing
from tokenmill.layers.blocks import Mixture
from tokenmill.layers.linear import Embedding, Head, Linear
from tokenmill.parallel import Group


@dataclass(frozen=True, kw_only=True)
class SummedLinear(Linear):
    """Cut along its inputs, so each rank's product is one term of the sum. Only the first rank has the bias."""

    shards: Group
    is_term: bool = False

    def as_term(self) -> "SummedLinear":
        return replace(self, is_term=True)

    def __call__(self, x: Tensor, routing: Routing | None, *, add_to: Tensor | None = None) -> Tensor:
        if self.is_term:
            return super().__call__(x, routing, add_to=add_to)
        # The residual stream is the larger number, so it joins last and is rounded once, not once for each rank.
        total = self.shards.sum(super().__call__(x, routing))
        return total if add_to is None else self.kernels.add(add_to, total)


@dataclass(frozen=True, kw_only=True)
class ReorderedLinear(SummedLinear):
    """For weights quantised in activation order: a rank holds whole groups, whose inputs lie on every rank."""

    widths: tuple[int, ...]  # of each rank's `x`
    order: Tensor  # the input that each of this rank's columns meets

    def __call__(self, x: Tensor, routing: Routing | None, *, add_to: Tensor | None = None) -> Tensor:
        own = self.shards.join_columns(x, self.widths).index_select(1, self.order)
        return super().__call__(own, routing, add_to=add_to)


@dataclass(frozen=True, kw_only=True)
class SummedMixture(Mixture):
    """Each rank has the whole router, and a part of every expert's inner size."""

    shards: Group

    def __call__(self, x: Tensor, batch: Batch, *, add_to: Tensor | None) -> Tensor:
        total = self.shards.sum(super().__call__(x, batch, add_to=None))
        return total if add_to is None else self.kernels.add(add_to, total)


@dataclass(frozen=True, kw_only=True)
class ShardedEmbedding(Embedding):
    shards: Group
    rows: range

    def __call__(self, ids: Tensor, routing: Routing | None = None) -> Tensor:
        elsewhere = (ids < self.rows.start) | (ids >= self.rows.stop)
        found = super().__call__((ids - self.rows.start).masked_fill_(elsewhere, 0), routing)
        return self.shards.sum(found.masked_fill_(elsewhere[:, None], 0))


@dataclass(frozen=True, kw_only=True)
class ShardedHead(Head):
    shards: Group
    widths: tuple[int, ...]  # of each rank's part of the vocabulary

    def __call__(self, hidden: Tensor, routing: Routing | None) -> Tensor:
        return self.shards.join_columns(super().__call__(hidden, routing), self.widths)
