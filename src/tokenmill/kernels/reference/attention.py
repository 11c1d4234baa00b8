"""Paged attention, one sequence at a time."""

import torch
from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache, Norm
from tokenmill.kernels.reference.norm import normalized

QUERIES_AT_ONCE = 256  # bounds the [heads, queries, keys] scores of a long prompt

Slots = tuple[Tensor, slice, Tensor]  # blocks, every head, and offsets in the blocks


def attend(qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
    heads = qkv.view(len(qkv), -1, spec.head_size)
    queries, keys, values = torch.split(heads, [width // spec.head_size for width in spec.widths], dim=1)
    queries, gates = (queries[:, ::2], queries[:, 1::2]) if spec.gated else (queries, None)
    angles = None if spec.rotary is None else spec.rotary[batch.positions]
    queries = _prepared(queries, spec.query_norm, angles)
    if spec.projections != "q":
        _store_new(_prepared(keys, spec.key_norm, angles), values if values.numel() else keys, spec, cache, batch)

    ahead = batch.ahead if spec.looks_ahead and batch.ahead is not None else torch.zeros_like(batch.slots)
    out = torch.zeros_like(queries)
    starts, lengths = batch.query_starts.tolist(), batch.context_lengths.tolist()
    for sequence, table_start in enumerate(batch.table_starts.tolist()):
        end, length = starts[sequence + 1], lengths[sequence]
        for first in range(starts[sequence], end, QUERIES_AT_ONCE):
            rows = slice(first, min(first + QUERIES_AT_ONCE, end))
            position = length - (end - first)
            blocks = batch.block_table[table_start:]
            out[rows] = _attend_run(queries[rows], position, ahead[rows], length, blocks, spec, cache)
    return (out if gates is None else out * gates.float().sigmoid()).flatten(1).to(qkv.dtype)


def _store_new(keys: Tensor, values: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> None:
    if spec.normed_values:
        assert spec.key_norm is not None
        values = normalized(values, Norm(values.new_ones(spec.head_size), spec.key_norm.eps))
    # A mask can hide a NaN key from earlier tokens, whose blocks other requests may share, but not a NaN value.
    keys, values = keys.where(values.isfinite(), torch.nan), values.where(values.isfinite(), 0.0)
    live = batch.slots >= 0
    blocks, offsets = batch.slots[live] // cache.block_size, batch.slots[live] % cache.block_size
    _store(cache.keys, (blocks, slice(None), offsets), keys[live], spec.key_scale)
    _store(cache.values, (blocks, slice(None), offsets), values[live], spec.value_scale)


def _prepared(heads: Tensor, norm: Norm | None, angles: Tensor | None) -> Tensor:
    """[tokens, heads, head size], normalised and rotated, in float32."""
    heads = heads.float() if norm is None else normalized(heads, norm)
    if angles is None:
        return heads
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, still = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)


def _store(part: Tensor, where: Slots, heads: Tensor, scale: float) -> None:
    """FP8 saturates, and rounds to nearest. torch indexes it only as bytes."""
    if part.dtype.itemsize > 1:
        part[where] = heads.to(part.dtype)
    else:
        largest = torch.finfo(part.dtype).max
        part.view(torch.uint8)[where] = (
            (heads.float() / scale).clamp(-largest, largest).to(part.dtype).view(torch.uint8)
        )


def _load(part: Tensor, where: Slots, scale: float) -> Tensor:
    if part.dtype.itemsize > 1:
        return part[where].float()
    return part.view(torch.uint8)[where].view(part.dtype).float() * scale


def _attend_run(
    queries: Tensor, position: int, ahead: Tensor, length: int, blocks: Tensor, spec: AttentionSpec, cache: KVCache
) -> Tensor:
    """Consecutive queries, the first at `position`, of a sequence that has `length` tokens in the cache."""
    behind = spec.window or length
    positions = torch.arange(position, position + len(queries), device=queries.device)
    last_seen = positions + (ahead if spec.causal else behind - 1)
    # Only slots that some query sees are read: any other may hold NaN, which a zero weight would not cancel.
    end = min(int(last_seen.max()) + 1, length)
    seen = torch.arange(max(position - behind + 1, 0), end, device=queries.device)
    where = blocks[seen // cache.block_size], slice(None), seen % cache.block_size
    keys, values = _load(cache.keys, where, spec.key_scale), _load(cache.values, where, spec.value_scale)
    visible = (positions[:, None] - seen < behind) & (seen <= last_seen[:, None])
    grouped = queries.reshape(len(queries), spec.num_kv_heads, spec.group, spec.head_size)
    scores = torch.einsum("qhgc,khc->hgqk", grouped * spec.scale, keys)
    if spec.soft_cap is not None:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    scores = scores.where(visible, -torch.inf)
    if spec.sinks is not None:
        sinks = spec.sinks.view(spec.num_kv_heads, spec.group, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return torch.einsum("hgqk,khc->qhgc", scores.softmax(-1)[..., : len(seen)], values).flatten(1, 2)
