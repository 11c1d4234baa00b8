"""Paged attention for any mix of sequences. The host plans none of it, so every mix can be captured in a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention.decode import attend_decoding
from tokenmill.kernels.triton.attention.heads import prepare_heads
from tokenmill.kernels.triton.attention.prefill import attend_runs
from tokenmill.kernels.triton.attention.work import Queries
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.rowwise import multiply

AttendRuns = Callable[[Card, Tensor, Queries, AttentionSpec, KVCache, Batch], None]


def attend(
    card: Card, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch, attend_prompts: AttendRuns = attend_runs
) -> Tensor:
    out, size = _attend_ungated(card, qkv, spec, cache, batch, attend_prompts), spec.head_size
    return multiply(card, out, qkv, size, run=size, stride=2 * size, sigmoid=True) if spec.gated else out


def _attend_ungated(
    card: Card, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch, attend_prompts: AttendRuns
) -> Tensor:
    out = qkv.new_empty(len(qkv), spec.num_heads * spec.head_size)
    prefilling = Queries(batch.query_starts, batch.context_lengths, batch.table_starts, batch.num_decoding)
    if card.deterministic:  # one kernel for every token, so that it is no matter how the token came to be computed
        prepare_heads(card, qkv, out, spec, cache, batch, first_token=None)
        attend_runs(card, out, prefilling._replace(first=None), spec, cache, batch)
        return out

    # Decoding comes first: through the prefix cache, a new prompt may read the very key that it stores.
    if (shared := batch.shared) is not None and spec.window is None:
        groups = Queries(shared.starts, shared.lengths, shared.table_starts, None, shared.members)
        log_totals = qkv.new_empty(len(qkv), spec.num_heads, dtype=torch.float32)
        prepare_heads(card, qkv, out, spec, cache, batch, first_token=None)
        attend_runs(card, out, groups, spec, cache, batch, log_totals)
        attend_decoding(card, qkv, out, spec, cache, batch, shared.skipped, log_totals)
    else:
        attend_decoding(card, qkv, out, spec, cache, batch)
        if batch.has_prefill:
            prepare_heads(card, qkv, out, spec, cache, batch, first_token=batch.num_decoding)
    if batch.has_prefill:
        attend_prompts(card, out, prefilling, spec, cache, batch)
    return out
