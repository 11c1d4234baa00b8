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
    load_matrix,
    store_results,
    store_state,
    strengths_and_decays,
    tail_at,
)

TILE, CONVOLVED_TOKENS = tl.constexpr(32), tl.constexpr(16)


@triton.jit
def _inverse(below):
    """Of the identity plus a strictly lower triangle, from its diagonal blocks of 2, then 4, and so on.

    The shorter way, by the triangle's powers, cancels huge numbers where keys repeat.
    """
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -below, 0.0))
    for level in tl.static_range(1, 5):  # up to the whole TILE
        inverse -= tl.dot(tl.dot(inverse, tl.where((row ^ column) >> level == 1, below, 0.0)), inverse)
    return inverse


@triton.jit(do_not_specialize=["sequences", "most_stepped"])
def convolve(
    QKVZ, CONVOLVED, TAILS, STARTS, READS, NUM_DECODING, CONVOLUTION, sequences, most_stepped,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Fills [tokens, HEADS, 3, PADDED] with the scan's queries, keys and values. It has no order, so all can help."""
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    head, index = tl.program_id(0), tl.arange(0, CONVOLVED_TOKENS)[:, None]
    for sequence in range(tl.load(NUM_DECODING) + tl.program_id(1), sequences, tl.num_programs(1)):
        start, end, read = tl.load(STARTS + sequence), tl.load(STARTS + sequence + 1), tl.load(READS + sequence)
        if end - start > most_stepped:
            tail = tail_at(TAILS, read, head, HEADS, KEY, VALUE, TAPS)
            for at in range(start + tl.program_id(2) * CONVOLVED_TOKENS, end, tl.num_programs(2) * CONVOLVED_TOKENS):
                token, live = at + index, at + index < end
                for part in tl.static_range(3):
                    x = convolved(
                        QKVZ, tail, start, read >= 0, CONVOLUTION, head, token, live, part,
                        HEADS, GROUP, KEY, VALUE, PADDED, TAPS,
                    )  # fmt: skip
                    tl.store(_convolved_at(CONVOLVED, head, token, part, HEADS, PADDED), x, live)


@triton.jit
def _convolved_at(CONVOLVED, head, token, PART: tl.constexpr, HEADS: tl.constexpr, PADDED: tl.constexpr):
    return CONVOLVED + ((token.to(tl.int64) * HEADS + head) * 3 + PART) * PADDED + tl.arange(0, PADDED)[None, :]


@triton.jit
def _scan_tile(matrix, CONVOLVED, head, token, live, strengths, decays, HEADS: tl.constexpr):
    """The tokens' results, and the matrix after them."""
    HALF: tl.constexpr = CONVOLVED.dtype.element_ty
    PADDED: tl.constexpr = matrix.shape[0]
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    decayed, whole = tl.cumsum(decays, 0), tl.sum(decays)
    between = tl.exp(tl.where(row >= column, decayed[:, None] - decayed[None, :], -float("inf")))

    keys = tl.load(_convolved_at(CONVOLVED, head, token, KEYS, HEADS, PADDED), live, 0.0)
    inverse = _inverse(tl.where(row > column, tl.dot(keys, keys.T) * between * strengths[:, None], 0.0))
    values = tl.load(_convolved_at(CONVOLVED, head, token, VALUES, HEADS, PADDED), live, 0.0)
    surprises = (values - tl.dot(keys, matrix.to(HALF)) * tl.exp(decayed)[:, None]) * strengths[:, None]
    written = tl.dot(inverse.to(HALF), surprises.to(HALF))

    queries = tl.load(_convolved_at(CONVOLVED, head, token, QUERIES, HEADS, PADDED), live, 0.0)
    results = tl.dot(queries, matrix.to(HALF)) * tl.exp(decayed)[:, None]
    results = tl.dot((tl.dot(queries, keys.T) * between).to(HALF), written.to(HALF), results)
    return results, tl.dot(keys.T, (written * tl.exp(whole - decayed)[:, None]).to(HALF), matrix * tl.exp(whole))


@triton.jit(do_not_specialize=["sequences", "most_stepped"])
def scan(
    QKVZ, STEPS, OUT, MATRICES, TAILS, STARTS, READS, WRITES, RATES, STEP_BIAS, GAIN, eps, sequences, most_stepped,
    CONVOLVED, NUM_DECODING,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    head, index = tl.program_id(0), tl.arange(0, TILE)
    for sequence in range(tl.load(NUM_DECODING) + tl.program_id(1), sequences, tl.num_programs(1)):
        start, end, read = tl.load(STARTS + sequence), tl.load(STARTS + sequence + 1), tl.load(READS + sequence)
        if end - start > most_stepped:
            matrix, at = load_matrix(MATRICES, read, head, HEADS, KEY, VALUE, PADDED), start
            while at < end:
                writes = tl.load(WRITES + at + index, at + index < end, -1)
                count = tl.minimum(tl.min(tl.where(writes >= 0, index + 1, TILE)), end - at)
                token, live, write = at + index, index < count, tl.max(tl.where(index < count, writes, -1))
                strengths, decays = strengths_and_decays(STEPS, RATES, STEP_BIAS, head, token, live, HEADS)
                token, live = token[:, None], live[:, None]
                results, matrix = _scan_tile(matrix, CONVOLVED, head, token, live, strengths, decays, HEADS)
                store_results(OUT, QKVZ, GAIN, eps, results, head, token, live, HEADS, GROUP, KEY, VALUE, PADDED)
                at += count
                if write >= 0:
                    store_state(
                        QKVZ, start, at, MATRICES, TAILS, read, write, matrix, head,
                        HEADS, GROUP, KEY, VALUE, PADDED, TAPS,
                    )  # fmt: skip
