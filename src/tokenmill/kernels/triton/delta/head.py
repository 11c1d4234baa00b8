"""What comes before and after the delta rule, for one value head.

`token` is [rows, 1]. `start` is the sequence's first token, and `tail` is where the inputs before that lie, if it
`has_past`. `part` is one of the four below, or one for each row.
"""

import triton
import triton.language as tl

from tokenmill.kernels.reference import delta

LENGTH_EPS = tl.constexpr(delta.LENGTH_EPS)
QUERIES, KEYS, VALUES, GATES = (tl.constexpr(part) for part in range(4))


@triton.jit
def _first_column(head, part, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr):
    """In a row of QKVZ, or of the convolution."""
    shared = (part * (HEADS // GROUP) + head // GROUP) * KEY
    return tl.where(part < VALUES, shared, 2 * (HEADS // GROUP) * KEY + ((part - VALUES) * HEADS + head) * VALUE)


@triton.jit
def _inputs(
    QKVZ, tail, start, has_past, head, token, live, part,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr,
):  # fmt: skip
    """[rows, PADDED], where a token before `start` is in the tail."""
    channel = tl.arange(0, PADDED)[None, :]
    own = QKVZ + token.to(tl.int64) * (2 * (HEADS // GROUP * KEY + HEADS * VALUE))
    own += _first_column(head, part, HEADS, GROUP, KEY, VALUE)
    earlier = tail + (token - start + TAPS - 1) * (2 * KEY + VALUE) + part * KEY
    wanted = live & ((token >= start) | has_past) & (channel < tl.where(part < VALUES, KEY, VALUE))
    return tl.load(tl.where(token >= start, own, earlier) + channel, wanted, 0.0)


@triton.jit
def convolved(
    QKVZ, tail, start, has_past, CONVOLUTION, head, token, live, part,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr,
):  # fmt: skip
    """Queries, keys or values as the rule takes them, in float32. They are zero where a token is not live."""
    channel = tl.arange(0, PADDED)[None, :]
    taps = CONVOLUTION + _first_column(head, part, HEADS, GROUP, KEY, VALUE) + channel
    has_taps = (part < GATES) & (channel < tl.where(part < VALUES, KEY, VALUE))
    x = tl.zeros((token.shape[0], PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        seen = token + tap + 1 - TAPS
        inputs = _inputs(QKVZ, tail, start, has_past, head, seen, live, part, HEADS, GROUP, KEY, VALUE, PADDED, TAPS)
        at = taps + tap * (2 * (HEADS // GROUP) * KEY + HEADS * VALUE)
        x += inputs.to(tl.float32) * tl.load(at, has_taps, 0.0)
    x *= tl.sigmoid(x)
    shortening = tl.rsqrt((tl.sum(x * x, 1)[:, None] + LENGTH_EPS) * tl.where(part == QUERIES, KEY, 1))
    return x * tl.where(part < VALUES, shortening, 1.0)


@triton.jit
def strengths_and_decays(STEPS, RATES, STEP_BIAS, head, token, live, HEADS: tl.constexpr):
    """Shaped like `token`. The decays are logarithms, and zero where a token is not live."""
    at = STEPS + token * (2 * HEADS) + head
    step = tl.load(at + HEADS, live, 0.0).to(tl.float32) + tl.load(STEP_BIAS + head)
    small = tl.exp(-tl.abs(step))  # log(1 + small) would lose the digits of a slow decay
    softplus = tl.maximum(step, 0.0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    return tl.sigmoid(tl.load(at, live, 0.0).to(tl.float32)), tl.where(live, -tl.load(RATES + head) * softplus, 0.0)


@triton.jit
def store_results(
    OUT, QKVZ, GAIN, eps, results, head, token, live,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, PADDED)[None, :]
    gates = _inputs(QKVZ, QKVZ, 0, False, head, token, live, GATES, HEADS, GROUP, KEY, VALUE, PADDED, 1).to(tl.float32)
    results *= tl.rsqrt(tl.sum(results * results, 1)[:, None] / VALUE + eps) * gates * tl.sigmoid(gates)
    results *= tl.load(GAIN + channel, channel < VALUE, 0.0).to(tl.float32)
    tl.store(OUT + (token.to(tl.int64) * HEADS + head) * VALUE + channel, results, live & (channel < VALUE))


@triton.jit
def load_matrix(
    MATRICES, slot, head, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr
):
    row, column = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    at = MATRICES + (slot.to(tl.int64) * HEADS + head) * (KEY * VALUE) + (row * VALUE + column)
    return tl.load(at, (slot >= 0) & (row < KEY) & (column < VALUE), 0.0).to(tl.float32)


@triton.jit
def tail_at(TAILS, slot, head, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, TAPS: tl.constexpr):
    return TAILS + (slot.to(tl.int64) * HEADS + head) * ((TAPS - 1) * (2 * KEY + VALUE))


@triton.jit
def store_state(
    QKVZ, start, end, MATRICES, TAILS, read, write, matrix, head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr,
):  # fmt: skip
    """The state before the token `end`, of a sequence that began from the slot `read`."""
    row, column, kept = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :], tl.arange(0, 4)[:, None]
    tail, token, live = tail_at(TAILS, read, head, HEADS, KEY, VALUE, TAPS), end + 1 - TAPS + kept, kept < TAPS - 1
    queries = _inputs(QKVZ, tail, start, read >= 0, head, token, live, QUERIES, HEADS, GROUP, KEY, VALUE, PADDED, TAPS)
    keys = _inputs(QKVZ, tail, start, read >= 0, head, token, live, KEYS, HEADS, GROUP, KEY, VALUE, PADDED, TAPS)
    values = _inputs(QKVZ, tail, start, read >= 0, head, token, live, VALUES, HEADS, GROUP, KEY, VALUE, PADDED, TAPS)
    tl.debug_barrier()  # the slot may be the one that other threads are still reading
    cells = MATRICES + (write.to(tl.int64) * HEADS + head) * (KEY * VALUE) + (row * VALUE + column)
    tl.store(cells, matrix, (row < KEY) & (column < VALUE))
    at = tail_at(TAILS, write, head, HEADS, KEY, VALUE, TAPS) + kept * (2 * KEY + VALUE) + column
    tl.store(at, queries, live & (column < KEY))
    tl.store(at + KEY, keys, live & (column < KEY))
    tl.store(at + 2 * KEY, values, live & (column < VALUE))
