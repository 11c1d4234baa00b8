"""The online softmax over tiles of the cache, which decode and prefill share.

Its state for each query row is `top`, the highest score so far in base 2; `total`, the sum of 2 ** (score - top); and
`weighted`, the same sum times the values.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tokenmill.kernels.operands import AttentionSpec
from tokenmill.kernels.triton.rowwise import tanh

LOG2_E = 1.4426950408889634
_LOG2_E = tl.constexpr(LOG2_E)
NO_SCORE = tl.constexpr(-1e30)  # the first `top`: finite, so that a tile with no visible key changes nothing


class Tiling(NamedTuple):
    rows: int  # of queries
    keys: int
    warps: int
    stages: int  # looking up a tile's blocks takes pipeline stages of its own


def score_arguments(spec: AttentionSpec) -> dict[str, Any]:
    """In base 2. A CAP of 0 is none."""
    return {"scale": spec.scale * LOG2_E, "CAP": (spec.soft_cap or 0) * LOG2_E}


@triton.jit
def empty_state(ROWS: tl.constexpr, PADDED: tl.constexpr):
    return tl.zeros((ROWS, PADDED), tl.float32), tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def capped(scores, scale, CAP: tl.constexpr, EXACT: tl.constexpr):
    """Scores that have yet to be multiplied by `scale`, as these had."""
    if CAP > 0:
        scores = tanh(scores * (scale / CAP), EXACT) * (CAP / scale)
    return scores


@triton.jit
def accumulate(weighted, top, total, queries, keys, values, visible, scale, CAP: tl.constexpr, MASKED: tl.constexpr):
    scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee")
    scores = capped(scores, scale, CAP, queries.dtype == tl.float32)
    if MASKED:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    weighted *= shrink[:, None]
    weighted = tl.dot(weights.to(queries.dtype), values.to(queries.dtype), weighted, input_precision="ieee")
    return weighted, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit
def fold(weighted, top, total, more_weighted, more_top, more_total):
    """Two states as one. The multiply-adds are written out, so that it rounds alike wherever it is compiled."""
    new_top = tl.maximum(top, more_top)
    shrink, more_shrink = tl.exp2(top - new_top), tl.exp2(more_top - new_top)
    weighted = tl.fma(weighted, tl.broadcast_to(shrink[:, None], weighted.shape), more_weighted * more_shrink[:, None])
    return weighted, new_top, tl.fma(total, shrink, more_total * more_shrink)


@triton.jit
def with_sinks(weighted, top, total, SINKS, head, wanted):
    """`head` and `wanted` are [rows]."""
    if SINKS is not None:
        sinks = tl.load(SINKS + head, wanted, NO_SCORE) * _LOG2_E
        weighted, top, total = fold(weighted, top, total, tl.zeros_like(weighted), sinks, wanted.to(tl.float32))
    return weighted, top, total
