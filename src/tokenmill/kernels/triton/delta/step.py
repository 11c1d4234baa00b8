"""The delta rule one token at a time, for decoding, drafts, and cards that cannot scan."""

import triton
import triton.language as tl

from tokenmill.kernels.triton.card import await_inputs, release_next
from tokenmill.kernels.triton.delta.head import (
    GATES,
    convolved,
    load_matrix,
    store_results,
    store_state,
    strengths_and_decays,
    tail_at,
)


@triton.jit(do_not_specialize=["sequences", "most_stepped"])
def step(
    QKVZ, STEPS, OUT, MATRICES, TAILS, STARTS, READS, WRITES, RATES, STEP_BIAS, GAIN, eps, sequences, most_stepped,
    CONVOLUTION,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    head, live, part = tl.program_id(0), tl.full((1, 1), True, tl.int1), tl.arange(0, 4)[:, None]
    for sequence in range(tl.program_id(1), sequences, tl.num_programs(1)):
        start, end, read = tl.load(STARTS + sequence), tl.load(STARTS + sequence + 1), tl.load(READS + sequence)
        if (end > start) & (end - start <= most_stepped):
            # An earlier step wrote the state, so it may be read before the projections have finished.
            matrix = load_matrix(MATRICES, read, head, HEADS, KEY, VALUE, PADDED)
            tail, has_past = tail_at(TAILS, read, head, HEADS, KEY, VALUE, TAPS), read >= 0
            await_inputs(DEPENDENT)
            for at in range(start, end):
                token, write = at + tl.zeros((1, 1), tl.int32), tl.load(WRITES + at)
                # As one tensor, these are worked out once. Apart, Triton has each thread redo those that it needs.
                parts = convolved(
                    QKVZ, tail, start, has_past, CONVOLUTION, head, at + 0 * part, part < GATES, part,
                    HEADS, GROUP, KEY, VALUE, PADDED, TAPS,
                )  # fmt: skip
                even, odd = tl.split(parts.T.reshape(PADDED, 2, 2))
                query, value = tl.split(even)
                key, _ = tl.split(odd)
                strength, decay = strengths_and_decays(STEPS, RATES, STEP_BIAS, head, token, live, HEADS)
                matrix *= tl.exp(decay)
                matrix += key[:, None] * ((value - tl.sum(key[:, None] * matrix, 0))[None, :] * strength)
                result = tl.sum(query[:, None] * matrix, 0)[None, :]
                if write >= 0:
                    store_state(
                        QKVZ, start, at + 1, MATRICES, TAILS, read, write, matrix, head,
                        HEADS, GROUP, KEY, VALUE, PADDED, TAPS,
                    )  # fmt: skip
                store_results(OUT, QKVZ, GAIN, eps, result, head, token, live, HEADS, GROUP, KEY, VALUE, PADDED)
    await_inputs(DEPENDENT)  # for a step with nothing to do here
