"""The delta rule for a tile of tokens at once, on tensor cores.

Within a tile, let d[i, j] be the decay from token j to token i, d[i] that from the tile's start, and S the matrix
there. What the tokens write, u, solves a triangular system, and the rest follows:

    u[i] = strength[i] * (v[i] - d[i] k[i] S - sum over j < i of d[i, j] (k[i] . k[j]) u[j])
    result[i] = d[i] q[i] S + sum over j <= i of d[i, j] (q[i] . k[j]) u[j]
    S' = d[last] S + sum over j of d[last, j] k[j]^T u[j]

A tile ends early at a token whose state is to be kept.
"""

import triton
import triton.language as tl

from tokenmill.kernels.triton.card import await_inputs, release_next
from tokenmill.kernels.triton.delta.head import (
    KEYS,
    QUERIES,
    VALUES,
    convolved,
    load_state,
    store_results,
    store_state,
    strengths_and_decays,
)


@triton.jit
def _inverse(below):
    """Of the identity plus a strictly lower triangle, from its diagonal blocks of 2, then 4, and so on.

    The shorter way, by the triangle's powers, cancels huge numbers where keys repeat.
    """
    TILE: tl.constexpr = below.shape[0]
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -below, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < TILE:
            inverse -= tl.dot(tl.dot(inverse, tl.where((row ^ column) >> level == 1, below, 0.0)), inverse)
    return inverse


@triton.jit(do_not_specialize=["most_stepped"])
def scan(
    QKVZ, STEPS, OUT, MATRICES, TAILS, STARTS, READS, WRITES, CONVOLUTION, RATES, STEP_BIAS, GAIN, eps, most_stepped,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr, TILE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, end, read = tl.load(STARTS + sequence), tl.load(STARTS + sequence + 1), tl.load(READS + sequence)
    await_inputs(DEPENDENT)
    if end - start <= most_stepped:
        return
    matrix, tail = load_state(MATRICES, TAILS, read, head, HEADS, KEY, VALUE, PADDED, TAPS)
    HALF: tl.constexpr = QKVZ.dtype.element_ty
    index, at = tl.arange(0, TILE), start
    while at < end:
        writes = tl.load(WRITES + at + index, at + index < end, -1)
        count = tl.minimum(tl.min(tl.where(writes >= 0, index + 1, TILE)), end - at)
        write = tl.max(tl.where(index < count, writes, -1))
        token, live = at + index[:, None], index[:, None] < count
        strengths, decays = strengths_and_decays(STEPS, RATES, STEP_BIAS, head, at + index, index < count, HEADS)
        decayed, whole = tl.cumsum(decays, 0), tl.sum(decays)
        between = tl.exp(tl.where(index[:, None] >= index[None, :], decayed[:, None] - decayed[None, :], -float("inf")))

        keys = convolved(
            QKVZ, tail, start, read >= 0, CONVOLUTION, head, token, live, KEYS, HEADS, GROUP, KEY, VALUE, PADDED, TAPS
        ).to(HALF)
        overlaps = tl.dot(keys, keys.T) * between * strengths[:, None]
        inverse = _inverse(tl.where(index[:, None] > index[None, :], overlaps, 0.0))
        values = convolved(
            QKVZ, tail, start, read >= 0, CONVOLUTION, head, token, live, VALUES, HEADS, GROUP, KEY, VALUE, PADDED, TAPS
        )
        surprises = (values - tl.dot(keys, matrix.to(HALF)) * tl.exp(decayed)[:, None]) * strengths[:, None]
        written = tl.dot(inverse.to(HALF), surprises.to(HALF))

        queries = convolved(
            QKVZ,
            tail,
            start,
            read >= 0,
            CONVOLUTION,
            head,
            token,
            live,
            QUERIES,
            HEADS,
            GROUP,
            KEY,
            VALUE,
            PADDED,
            TAPS,
        ).to(HALF)
        results = tl.dot(queries, matrix.to(HALF)) * tl.exp(decayed)[:, None]
        results = tl.dot((tl.dot(queries, keys.T) * between).to(HALF), written.to(HALF), results)
        store_results(OUT, QKVZ, GAIN, eps, results, head, token, live, HEADS, GROUP, KEY, VALUE, PADDED)

        matrix = tl.dot(keys.T, (written * tl.exp(whole - decayed)[:, None]).to(HALF), matrix * tl.exp(whole))
        at += count
        if write >= 0:
            store_state(
                QKVZ, tail, start, read >= 0, MATRICES, TAILS, write, matrix, head, at,
                HEADS, GROUP, KEY, VALUE, PADDED, TAPS,
            )  # fmt: skip
