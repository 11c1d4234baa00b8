"""Gated DeltaNet for any mix of sequences, as reference/delta.py defines it.

A program takes one value head of one sequence through everything, with the head's matrix in its registers. So a state
is read once and written once, and programs never meet. `step.py` goes token by token, and `scan.py` tile by tile.
"""

import triton
from torch import Tensor

from tokenmill.kernels.operands import Batch, DeltaSpec, States
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.delta.scan import convolve, scan
from tokenmill.kernels.triton.delta.step import step

MAX_STEPPED = 16  # tokens of a sequence, where there is a choice
# A step is padded with many empty sequences, and a program for each would take longer than the work. So a head has at
# most this many programs, which take the sequences in turn.
STEPPING_PROGRAMS, SCANNING_PROGRAMS = 128, 16
CONVOLVING_PROGRAMS = 8  # for each of those that scan
# Of a thread. Two programs then share a multiprocessor, and one loads while the other computes.
STEPPING_REGISTERS = 128


def recur(card: Card, qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
    assert batch.states is not None
    out = qkvz.new_empty(len(qkvz), spec.num_value_heads * spec.value_size)
    # The scan rounds otherwise than the steps, so with it a result would depend on the chunking.
    scans = batch.has_prefill and card.multiplies_on_tensor_cores(qkvz.dtype) and not card.deterministic
    heads, sequences = spec.num_value_heads, len(batch.context_lengths)
    bounds = (sequences, MAX_STEPPED if scans else len(qkvz))
    weights = (spec.decay_rates, spec.step_bias, spec.norm.gain, spec.norm.eps)
    arguments = (qkvz, steps, out, *states, batch.query_starts, *batch.states, *weights, *bounds)
    padded = max(triton.next_power_of_2(max(spec.key_size, spec.value_size)), 16)
    shape = {"HEADS": heads, "GROUP": spec.group, "KEY": spec.key_size, "VALUE": spec.value_size, "PADDED": padded}
    constants = shape | {"TAPS": len(spec.convolution), "DEPENDENT": card.has_dependent_launch, "num_stages": 1}
    warps = 8 if padded > 64 else 4
    grid = (heads, min(sequences, STEPPING_PROGRAMS))
    card.launch(step, grid, *arguments, spec.convolution, **constants, num_warps=warps, maxnreg=STEPPING_REGISTERS)
    if scans:
        grid, convolved = (heads, min(sequences, SCANNING_PROGRAMS)), qkvz.new_empty(len(qkvz), heads, 3, padded)
        tensors = (qkvz, convolved, states.tails, batch.query_starts, batch.states.reads, batch.num_decoding)
        card.launch(convolve, (*grid, CONVOLVING_PROGRAMS), *tensors, spec.convolution, *bounds, **constants)
        card.launch(scan, grid, *arguments, convolved, batch.num_decoding, **constants, num_warps=warps)
    return out
