"""Attention for sequences with any number of new tokens, whose keys and values are already in the cache.

For one key head, a sequence's queries are [tokens * group] rows, and a program takes a run of them. So any grouping
of heads fills its tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention import heads
from tokenmill.kernels.triton.attention.softmax import LOG2_E, NO_SCORE, Tiling, accumulate, load_tile
from tokenmill.kernels.triton.attention.work import first_visible, load_item, prefill_work
from tokenmill.kernels.triton.card import Card


def choose_tiling(card: Card, spec: AttentionSpec, dtype: torch.dtype, block_size: int) -> Tiling:
    padded = heads.padded_size(spec)
    if not card.multiplies_on_tensor_cores(dtype):
        return Tiling(32 if padded <= 64 else 16, 16, 4, 1)
    if padded > 128:
        return Tiling(64, 32, 8, 3 if card.shared_bytes > 160_000 else 2)
    # A tile that lies within one block is much the faster.
    return Tiling(64, 64 if block_size % 64 == 0 and card.shared_bytes > 160_000 else 32, 4, 5)


@triton.jit
def _prefill(
    QUERIES, KEYS, VALUES, WORK, QUERY_STARTS, CONTEXT_LENGTHS, TABLE_STARTS, BLOCK_TABLE, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    sequence, part, parts, _ = load_item(WORK, tl.program_id(0) // KV_HEADS)
    if parts == 0:
        return
    first_token = tl.load(QUERY_STARTS + sequence)
    num_tokens = tl.load(QUERY_STARTS + sequence + 1) - first_token
    length = tl.load(CONTEXT_LENGTHS + sequence)
    blocks = BLOCK_TABLE + tl.load(TABLE_STARTS + sequence)

    first_row = (parts - 1 - part) * ROWS  # the last rows see the most keys, so they start first
    row, channel = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    live = (row < num_tokens * GROUP) & (channel < SIZE)
    token = (first_token + row // GROUP).to(tl.int64)
    at = QUERIES + ((token * KV_HEADS + kv_head) * GROUP + row % GROUP) * SIZE + channel
    queries = tl.load(at, live, 0.0)

    # Some row sees each key of first..end, and every row sees each key before `shared`.
    position = length - num_tokens + row // GROUP
    first_position = length - num_tokens + first_row // GROUP
    last_position = length - num_tokens + (first_row + ROWS - 1) // GROUP
    first = first_visible(first_position, WINDOW)
    if CAUSAL:
        shared, end = first_position + 1, tl.minimum(last_position + 1, length)
    elif WINDOW > 0:
        end = tl.minimum(last_position + WINDOW, length)
    else:
        shared, end = length, length

    weighted = tl.zeros((ROWS, PADDED), tl.float32)
    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if WINDOW > 0:
        masked_from = first // TILE * TILE
    else:
        masked_from = shared // TILE * TILE
        for tile in range(0, masked_from, TILE):
            keys, values = load_tile(
                KEYS, VALUES, blocks, kv_head, tile, 0, end, KV_HEADS, BLOCK, SIZE, PADDED, TILE, False
            )
            weighted, top, total = accumulate(weighted, top, total, queries, keys, values, True, scale, False)
    for tile in range(masked_from, end, TILE):
        keys, values = load_tile(
            KEYS, VALUES, blocks, kv_head, tile, first, end, KV_HEADS, BLOCK, SIZE, PADDED, TILE, True
        )
        seen = tile + tl.arange(0, TILE)[None, :]
        visible = (seen <= position) if CAUSAL else (seen < end)
        if WINDOW > 0:
            visible = visible & (tl.abs(position - seen) < WINDOW)
        weighted, top, total = accumulate(weighted, top, total, queries, keys, values, visible, scale, True)
    tl.store(at, weighted / tl.where(total > 0, total, 1.0)[:, None], live)


def attend_prefilling(card: Card, queries: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> None:
    """Replaces the queries of the tokens that are not decoding with their results."""
    tiling = choose_tiling(card, spec, queries.dtype, cache.block_size)
    key = ("prefill", tiling.rows, spec.group)
    if key not in batch.memo:
        batch.memo[key] = prefill_work(card, batch, rows=tiling.rows, group=spec.group)
    work = batch.memo[key]
    card.launch(
        _prefill,
        (spec.num_kv_heads * len(work),),
        QUERIES=queries,
        WORK=work,
        QUERY_STARTS=batch.query_starts,
        CONTEXT_LENGTHS=batch.context_lengths,
        TABLE_STARTS=batch.table_starts,
        BLOCK_TABLE=batch.block_table,
        scale=spec.scale * LOG2_E,
        WINDOW=spec.window or 0,
        CAUSAL=spec.causal,
        ROWS=tiling.rows,
        TILE=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **heads.shape_arguments(spec, cache),
    )
