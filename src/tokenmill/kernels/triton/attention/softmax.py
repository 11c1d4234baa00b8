"""The online softmax over tiles of the cache, which decode and prefill share.

Its state for each query row is `top`, the highest score so far in base 2; `total`, the sum of 2 ** (score - top); and
`weighted`, the same sum times the values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tokenmill.kernels.triton.attention.heads import cache_offset

LOG2_E = 1.4426950408889634
NO_SCORE = tl.constexpr(-1e30)  # the first `top`: finite, so that a tile with no visible key changes nothing


class Tiling(NamedTuple):
    rows: int  # of queries
    keys: int
    warps: int
    stages: int  # looking up a tile's blocks takes pipeline stages of its own


@triton.jit
def load_tile(
    KEYS, VALUES, blocks, kv_head, tile_start, first, end,
    KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Keys and values, [TILE, PADDED]. With MASKED they are zero outside first..end.

    Masking the scores would not do: an unused slot may hold NaN, and zero times NaN is NaN.
    """
    position = tile_start + tl.arange(0, TILE)
    channel = tl.arange(0, PADDED)[None, :]
    wanted = (position >= first) & (position < end)
    if BLOCK % TILE == 0:  # the whole tile lies in one block
        block = tl.load(blocks + tile_start // BLOCK, tile_start < end, 0)
        offset = tile_start % BLOCK + tl.arange(0, TILE)
    else:
        block = tl.load(blocks + position // BLOCK, position < end, 0)
        offset = position % BLOCK
    at = cache_offset(block, kv_head, offset, KV_HEADS, BLOCK, SIZE)[:, None] + channel
    live = channel < SIZE
    if MASKED:
        live = live & wanted[:, None]
    return tl.load(KEYS + at, live, 0.0), tl.load(VALUES + at, live, 0.0)


@triton.jit
def accumulate(weighted, top, total, queries, keys, values, visible, scale, MASKED: tl.constexpr):
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if MASKED:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink[:, None], input_precision="ieee")
    return weighted, new_top, total * shrink + tl.sum(weights, 1)
