"""Gated DeltaNet, one token at a time.

Each head remembers a matrix from keys to values. A token lets it decay, moves what it holds for the token's key towards
the token's value, and reads it with the query.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.operands import Batch, DeltaSpec, States
from tokenmill.kernels.reference.norm import normalized

LENGTH_EPS = 1e-6  # under the root of a query's or key's squared length


def allocate(spec: DeltaSpec, num_slots: int, dtype: torch.dtype, like: Tensor) -> States:
    """Matrices are [key_size, value_size]."""
    heads = (num_slots, spec.num_value_heads)
    matrices = like.new_empty(*heads, spec.key_size, spec.value_size, dtype=dtype)
    return States(matrices, like.new_empty(*heads, len(spec.convolution) - 1, spec.head_channels))


def recur(qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
    assert batch.states is not None
    channels, taps = spec.convolution.shape[1], _by_head(spec.convolution, spec).transpose(0, 1)
    inputs, gates = _by_head(qkvz[:, :channels].float(), spec), qkvz[:, channels:].view(len(qkvz), -1, spec.value_size)
    strengths, decay_steps = steps.float().chunk(2, dim=1)
    strengths, decays = strengths.sigmoid(), torch.exp(-spec.decay_rates * F.softplus(decay_steps + spec.step_bias))

    out, writes = torch.zeros_like(gates, dtype=torch.float32), batch.states.writes.tolist()
    for (start, end), read in zip(pairwise(batch.query_starts.tolist()), batch.states.reads.tolist(), strict=False):
        matrix, tail = (part[read].float() if read >= 0 else part.new_zeros(part.shape[1:]).float() for part in states)
        for token in range(start, end):
            seen = torch.cat([tail, inputs[token, :, None]], dim=1)  # [heads, width, channels]
            query, key, value = F.silu((seen * taps).sum(1)).tensor_split((spec.key_size, 2 * spec.key_size), dim=1)
            query, key = (x * (x.square().sum(1, keepdim=True) + LENGTH_EPS).rsqrt() for x in (query, key))
            matrix, tail = matrix * decays[token, :, None, None], seen[:, 1:]
            change = (value - torch.einsum("hk,hkv->hv", key, matrix)) * strengths[token, :, None]
            matrix = matrix + key[:, :, None] * change[:, None]
            out[token] = torch.einsum("hk,hkv->hv", query * spec.key_size**-0.5, matrix)
            if writes[token] >= 0:
                states.matrices[writes[token]], states.tails[writes[token]] = matrix, tail
    return (normalized(out, spec.norm) * F.silu(gates.float())).flatten(1).to(qkvz.dtype)


def _by_head(rows: Tensor, spec: DeltaSpec) -> Tensor:
    """[rows, value heads, head_channels]"""
    size = spec.num_key_heads * spec.key_size
    queries, keys, values = rows.tensor_split((size, 2 * size), dim=1)
    shared = [
        part.reshape(len(rows), -1, spec.key_size).repeat_interleave(spec.group, dim=1) for part in (queries, keys)
    ]
    return torch.cat([*shared, values.reshape(len(rows), -1, spec.value_size)], dim=2)
