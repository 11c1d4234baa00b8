"""The delta rule one token at a time, for decoding, drafts, and cards that cannot scan."""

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


@triton.jit(do_not_specialize=["most_stepped"])
def step(
    QKVZ, STEPS, OUT, MATRICES, TAILS, STARTS, READS, WRITES, CONVOLUTION, RATES, STEP_BIAS, GAIN, eps, most_stepped,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, end, read = tl.load(STARTS + sequence), tl.load(STARTS + sequence + 1), tl.load(READS + sequence)
    if (end == start) | (end - start > most_stepped):
        if tl.program_id(0) == 0:  # some program must wait
            await_inputs(DEPENDENT)
        return
    # An earlier step wrote the state, so it may be read before the projections have finished.
    matrix, tail = load_state(MATRICES, TAILS, read, head, HEADS, KEY, VALUE, PADDED, TAPS)
    await_inputs(DEPENDENT)
    for at in range(start, end):
        token, live, write = at + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1), tl.load(WRITES + at)
        query = convolved(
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
        )
        key = convolved(
            QKVZ, tail, start, read >= 0, CONVOLUTION, head, token, live, KEYS, HEADS, GROUP, KEY, VALUE, PADDED, TAPS
        )
        value = convolved(
            QKVZ, tail, start, read >= 0, CONVOLUTION, head, token, live, VALUES, HEADS, GROUP, KEY, VALUE, PADDED, TAPS
        )
        strength, decay = strengths_and_decays(STEPS, RATES, STEP_BIAS, head, token, live, HEADS)
        matrix *= tl.exp(decay)
        matrix += key.T * ((value - tl.sum(key.T * matrix, 0)[None, :]) * strength)
        result = tl.sum(query.T * matrix, 0)[None, :]
        if write >= 0:
            store_state(
                QKVZ, tail, start, read >= 0, MATRICES, TAILS, write, matrix, head, at + 1,
                HEADS, GROUP, KEY, VALUE, PADDED, TAPS,
            )  # fmt: skip
        store_results(OUT, QKVZ, GAIN, eps, result, head, token, live, HEADS, GROUP, KEY, VALUE, PADDED)
