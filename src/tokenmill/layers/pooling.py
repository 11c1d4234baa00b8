"""From the last hidden states to embeddings or classes. It is small beside the layers, so it is torch, in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.config.pooler import Function, Mode, Pooler

_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "identity": lambda rows: rows,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softmax": partial(torch.softmax, dim=1),
    "relu": torch.relu,
    "gelu": F.gelu,
    "normalize": partial(F.normalize, dim=1),
}


class Spans(NamedTuple):
    """Runs of a step's tokens, none of them empty, as int64 tensors on the device."""

    tokens: Tensor  # all of their rows, run after run
    offsets: Tensor  # [runs] where each begins in `tokens`
    lengths: Tensor  # [runs]
    positions: Tensor  # for each of `tokens`, its place in its prompt


@dataclass(frozen=True)
class PoolingHead:
    pooler: Pooler
    weights: Sequence[tuple[Tensor, Tensor | None]]  # and biases, of the pooler's dense layers

    def pool(self, states: Tensor, spans: Spans) -> Tensor:
        """A row for each run."""
        return torch.cat([_pooled(mode, states, spans) for mode in self.pooler.modes], dim=1)

    def finish(self, rows: Tensor, width: int, *, activated: bool) -> Tensor:
        pooler, rows = self.pooler, rows.float()
        for dense, (weight, bias) in zip(pooler.dense, self.weights, strict=True):
            rows = F.normalize(rows, dim=1) if dense.normalizes_inputs else rows
            rows = _FUNCTIONS[dense.function](F.linear(rows, weight, bias))
        rows = rows[:, :width] if pooler.embeds else (rows - pooler.logit_mean) / pooler.logit_sigma
        return _FUNCTIONS[pooler.activation](rows) if activated else rows


def _pooled(mode: Mode, states: Tensor, spans: Spans) -> Tensor:
    tokens, offsets, lengths, positions = spans
    if mode in ("cls", "lasttoken"):
        return states[tokens[offsets if mode == "cls" else offsets + lengths - 1]].float()
    # A bag's rows are added in order, so a prompt's result does not depend on its neighbours.
    reduce = partial(F.embedding_bag, tokens, states.float(), offsets)
    if mode == "weightedmean":
        totals = lengths * (2 * positions[offsets] + lengths + 1) // 2
        return reduce(mode="sum", per_sample_weights=positions.float() + 1) / totals[:, None]
    if mode == "mean_sqrt_len_tokens":
        return reduce(mode="sum") / lengths[:, None].sqrt()
    return reduce(mode=mode)
