"""Gated DeltaNet for any mix of sequences, as reference/delta.py defines it.

A program takes one value head of one sequence through everything, with the head's matrix in its registers. So a state
is read once and written once, and programs never meet. `step.py` goes token by token, and `scan.py` tile by tile.
"""

import triton
from torch import Tensor

from tokenmill.kernels.operands import Batch, DeltaSpec, States
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.delta.scan import scan
from tokenmill.kernels.triton.delta.step import step

MAX_STEPPED = 16  # tokens of a sequence, where there is a choice


def recur(card: Card, qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
    assert batch.states is not None
    out = qkvz.new_empty(len(qkvz), spec.num_value_heads * spec.value_size)
    # The scan rounds otherwise than the steps, so with it a result would depend on the chunking.
    scans = batch.has_prefill and card.multiplies_on_tensor_cores(qkvz.dtype) and not card.deterministic
    grid = (spec.num_value_heads * len(batch.context_lengths),)
    tensors = (qkvz, steps, out, *states, batch.query_starts, *batch.states)
    weights = (spec.convolution, spec.decay_rates, spec.step_bias, spec.norm.gain, spec.norm.eps)
    padded = max(triton.next_power_of_2(max(spec.key_size, spec.value_size)), 16)
    constants = {
        "HEADS": spec.num_value_heads,
        "GROUP": spec.group,
        "KEY": spec.key_size,
        "VALUE": spec.value_size,
        "PADDED": padded,
        "TAPS": len(spec.convolution),
        "DEPENDENT": card.has_dependent_launch,
        "num_warps": 8 if padded > 64 else 4,
        "num_stages": 1,
    }
    most_stepped = MAX_STEPPED if scans else len(qkvz)
    card.launch(step, grid, *tensors, *weights, most_stepped, **constants)
    if scans:
        card.launch(scan, grid, *tensors, *weights, most_stepped, TILE=64 if card.has_room else 32, **constants)
    return out
