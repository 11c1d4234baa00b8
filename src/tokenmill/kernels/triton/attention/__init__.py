"""Paged attention for any mix of sequences. The host plans none of it, so every mix can be captured in a graph."""

from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention.decode import attend_decoding
from tokenmill.kernels.triton.attention.heads import prepare_prefill
from tokenmill.kernels.triton.attention.prefill import attend_prefilling
from tokenmill.kernels.triton.card import Card


def attend(card: Card, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
    out = qkv.new_empty(len(qkv), spec.num_heads * spec.head_size)
    # Decoding comes first: through the prefix cache, a new prompt may read the very key that it stores.
    attend_decoding(card, qkv, out, spec, cache, batch)
    if batch.has_prefill:
        prepare_prefill(card, qkv, out, spec, cache, batch)
        attend_prefilling(card, out, spec, cache, batch)
    return out
