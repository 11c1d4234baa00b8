"""Random Gated DeltaNets, and steps for them."""

from dataclasses import replace

import torch

from tests.kernels.batches import ints, make_batch
from tests.kernels.comparing import make_norm, moved, normal
from tokenmill.kernels.operands import DeltaSpec, StateSlots


def random_delta(kernels, key_heads, value_heads, key_size, value_size, width=4):
    """Some heads forget within a token, and some remember for hundreds."""
    convolution = normal(kernels, width, 2 * key_heads * key_size + value_heads * value_size, scale=0.6)
    rates, bias = torch.logspace(-2.5, 1, value_heads), normal(kernels, value_heads, scale=2)
    return DeltaSpec(
        key_heads, value_heads, key_size, value_size, convolution, rates, bias, make_norm(kernels, "rms", value_size)
    )


def random_inputs(kernels, spec, tokens):
    width = spec.convolution.shape[1] + spec.num_value_heads * spec.value_size
    return normal(kernels, tokens, width), normal(kernels, tokens, 2 * spec.num_value_heads, scale=2)


class Layer:
    """With slots that start as NaN, as recycled ones may."""

    def __init__(self, kernels, spec, num_slots, dtype=torch.float32):
        weights = {name: getattr(spec, name).to(kernels.device) for name in ("convolution", "decay_rates", "step_bias")}
        self.kernels, self.spec = kernels, replace(spec, norm=moved(kernels, spec.norm), **weights)
        self.states = kernels.allocate_states(self.spec, num_slots, dtype)
        for part in self.states:
            part.fill_(torch.nan)

    def step(self, inputs, sequences, padding=0):
        """Each sequence is its rows of the inputs, the slot that it reads, and by row the slots that it writes."""
        kernels, rows = self.kernels, [row for run, _, _ in sequences for row in run]
        runs = [range(len(run)) for run, _, _ in sequences]
        batch = make_batch(runs, [range(-(-len(run) // 16)) for run in runs], 16, kernels.device, padding=padding)
        reads = [read for _, read, _ in sequences] + [-1] * (len(batch.context_lengths) - len(sequences))
        writes = [by_row.get(row, -1) for run, _, by_row in sequences for row in run] + [-1] * padding
        batch = replace(batch, states=StateSlots(ints(reads, kernels.device), ints(writes, kernels.device)))
        padded = [torch.cat([part[rows], torch.full((padding, part.shape[1]), torch.nan)]) for part in inputs]
        return kernels.recur(*(moved(kernels, part) for part in padded), self.spec, self.states, batch)[: len(rows)]
