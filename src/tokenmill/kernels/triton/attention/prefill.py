"""Attention for runs of any number of queries, whose keys and values are already in the cache.

For one key head, a run's queries are [tokens * group] rows, and a program takes a tile of them. So any grouping of
heads fills its tiles. A few queries on a long context, as when drafts are verified, share its keys out in parts.

On a deterministic card every token comes here. Its result is then the fold, in order, of one state for each span of
keys, and has the same bits whether one program works through the spans or each has a program.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention.cache import cache_arguments, load_tile, padded_size, to_meet_cache
from tokenmill.kernels.triton.attention.softmax import (
    Tiling,
    accumulate,
    empty_state,
    fold,
    score_arguments,
    with_sinks,
)
from tokenmill.kernels.triton.attention.work import (
    Queries,
    first_visible,
    is_last_to_arrive,
    load_item,
    span_of,
    span_start,
    tile_work,
)
from tokenmill.kernels.triton.card import Card, await_inputs, release_next

PROGRAMS_PER_MULTIPROCESSOR = 2  # to aim for, by cutting contexts into parts
LONG_WINDOW = tl.constexpr(512)


def choose_tiling(card: Card, spec: AttentionSpec, dtype: torch.dtype, cache: KVCache) -> Tiling:
    padded = padded_size(spec)
    if not card.multiplies_on_tensor_cores(dtype):
        return Tiling(32 if padded <= 64 else 16, 16, 4, 1)
    if padded > 256:
        return Tiling(32, 32, 8, 3) if card.has_room else Tiling(16, 16, 4, 2)
    if padded > 128:
        return Tiling(64, 32, 8, 3 if card.has_room else 2)
    if card.deterministic:  # most of its work is decoding, which wants many small tiles on their way
        return Tiling(64, 32, 4, 7 if card.has_room else 5)
    # A tile that lies within one block is much the faster.
    return Tiling(64, 64 if cache.block_size % 64 == 0 and card.has_room else 32, 4, 5)


@triton.jit
def _attend_part(
    queries, position, last_seen, KEYS, VALUES, blocks, kv_head, start, stop,
    first, first_shared, shared, end, scale,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, MANTISSA: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The state for the keys start..stop. Some row sees each of first..end, and every row first_shared..shared."""
    PADDED: tl.constexpr = queries.shape[1]
    weighted, top, total = empty_state(queries.shape[0], PADDED)
    start, stop = tl.maximum(start, first // TILE * TILE), tl.minimum(stop, end)
    # A window's edge, the tiles that need no mask, and the rest. A short window has too few for loops of their own.
    for stretch in tl.static_range(1 if WINDOW == 0 else (0 if WINDOW >= LONG_WINDOW else 2), 3):
        until = stop
        if stretch == 0:
            until = tl.minimum(tl.cdiv(first_shared, TILE), stop // TILE) * TILE
        elif stretch == 1:
            until = tl.minimum(shared, stop) // TILE * TILE
        for tile in range(start, until, TILE):
            keys, values = load_tile(
                KEYS, VALUES, blocks, kv_head, tile, first, end, KV_HEADS, BLOCK, SIZE, PADDED, MANTISSA, TILE,
                stretch != 1,
            )  # fmt: skip
            seen = tile + tl.arange(0, TILE)[None, :]
            visible = (seen <= last_seen) if CAUSAL else (seen < end)
            if WINDOW > 0:
                visible = visible & ((position - seen if CAUSAL else tl.abs(position - seen)) < WINDOW)
            weighted, top, total = accumulate(
                weighted, top, total, queries, keys, values, visible, scale, CAP, stretch != 1
            )
        start = tl.maximum(start, until)
    return weighted, top, total


@triton.jit
def _prefill(
    QUERIES, LOG_TOTALS, KEYS, VALUES, WORK, ARRIVALS, PARTIALS, PARTIAL_SUMS,
    STARTS, CONTEXT_LENGTHS, TABLE_STARTS, MEMBERS, BLOCK_TABLE, SINKS, AHEAD, scale, key_scale, value_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    MANTISSA: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    CAP: tl.constexpr, SPANS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    run, index, parts, first_place = load_item(WORK, tl.program_id(0) // KV_HEADS)
    if parts == 0:
        return
    first_token = tl.load(STARTS + run)
    num_tokens = tl.load(STARTS + run + 1) - first_token
    length = tl.load(CONTEXT_LENGTHS + run)
    blocks = BLOCK_TABLE + tl.load(TABLE_STARTS + run)

    part = index % parts
    first_row = (tl.cdiv(num_tokens * GROUP, ROWS) - 1 - index // parts) * ROWS  # the last rows see the most keys
    row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    is_query, token = row < num_tokens * GROUP, first_token + row // GROUP
    num_cached = length - num_tokens
    if MEMBERS is not None:
        token, num_cached = tl.load(MEMBERS + token, is_query, 0), length
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    live = is_query[:, None] & (channel < SIZE)
    queries = to_meet_cache(tl.load(QUERIES + head[:, None] * SIZE + channel, live, 0.0), MANTISSA)

    position = num_cached + row[:, None] // GROUP
    first_position, last_position = num_cached + first_row // GROUP, num_cached + (first_row + ROWS - 1) // GROUP
    first, first_shared = first_visible(first_position, WINDOW), first_visible(last_position, WINDOW)
    last_seen, shared, end = position, length, length
    if AHEAD is not None:
        last_seen += tl.load(AHEAD + token, is_query, 0)[:, None]
        shared, end = first_position + 1, tl.minimum(tl.max(last_seen) + 1, length)
    elif CAUSAL:
        shared, end = first_position + 1, tl.minimum(last_position + 1, length)
    elif WINDOW > 0:
        shared, end = tl.minimum(first_position + WINDOW, length), tl.minimum(last_position + WINDOW, length)

    run_first = first_visible(num_cached, WINDOW)
    if SPANS:
        weighted, top, total = empty_state(ROWS, PADDED)
        first_span = span_of(run_first) + part
        for span in range(first_span, tl.where(parts > 1, first_span, span_of(end - 1)) + 1):
            more_weighted, more_top, more_total = _attend_part(
                queries, position, last_seen, KEYS, VALUES, blocks, kv_head, span_start(span), span_start(span + 1),
                first, first_shared, shared, end, scale * key_scale,
                KV_HEADS, SIZE, BLOCK, MANTISSA, CAP, WINDOW, CAUSAL, TILE,
            )  # fmt: skip
            weighted, top, total = fold(weighted, top, total, more_weighted, more_top, more_total)
    else:
        keys_each = tl.cdiv(num_cached - run_first, parts * TILE) * TILE
        start = run_first // TILE * TILE + part * keys_each
        weighted, top, total = _attend_part(
            queries, position, last_seen, KEYS, VALUES, blocks, kv_head,
            start, tl.where(part < parts - 1, start + keys_each, end),
            first, first_shared, shared, end, scale * key_scale,
            KV_HEADS, SIZE, BLOCK, MANTISSA, CAP, WINDOW, CAUSAL, TILE,
        )  # fmt: skip

    if parts > 1:
        first_place = (first_place + index - part) * KV_HEADS + kv_head
        place = (first_place + part * KV_HEADS) * ROWS + tl.arange(0, ROWS)
        tl.store(PARTIALS + place[:, None] * PADDED + channel, weighted, is_query[:, None])
        tl.store(PARTIAL_SUMS + 2 * place, top)
        tl.store(PARTIAL_SUMS + 2 * place + 1, total)
        if is_last_to_arrive(ARRIVALS + first_place, parts):
            merged, merged_top, merged_total = _merged(
                PARTIALS, PARTIAL_SUMS, first_place, parts, is_query, KV_HEADS, PADDED
            )
            _store(
                QUERIES, LOG_TOTALS, SINKS, head, is_query, merged, merged_top, merged_total, value_scale, SIZE, HEADS
            )
    else:
        _store(QUERIES, LOG_TOTALS, SINKS, head, is_query, weighted, top, total, value_scale, SIZE, HEADS)


@triton.jit
def _merged(PARTIALS, PARTIAL_SUMS, first_place, parts, is_query, KV_HEADS: tl.constexpr, PADDED: tl.constexpr):
    ROWS: tl.constexpr = is_query.shape[0]
    weighted, top, total = empty_state(ROWS, PADDED)
    for part in tl.range(parts, num_stages=1):
        place = (first_place + part * KV_HEADS) * ROWS + tl.arange(0, ROWS)
        # .cg reads past this multiprocessor's own cache, which other programs' stores do not reach.
        at = PARTIALS + place[:, None] * PADDED + tl.arange(0, PADDED)[None, :]
        more_weighted = tl.load(at, is_query[:, None], 0.0, cache_modifier=".cg")
        more_top = tl.load(PARTIAL_SUMS + 2 * place, cache_modifier=".cg")
        more_total = tl.load(PARTIAL_SUMS + 2 * place + 1, cache_modifier=".cg")
        weighted, top, total = fold(weighted, top, total, more_weighted, more_top, more_total)
    return weighted, top, total


@triton.jit
def _store(
    OUT, LOG_TOTALS, SINKS, head, is_query, weighted, top, total, value_scale, SIZE: tl.constexpr, HEADS: tl.constexpr
):
    weighted, top, total = with_sinks(weighted, top, total, SINKS, head % HEADS, is_query)
    channel = tl.arange(0, weighted.shape[1])[None, :]
    factor = value_scale / tl.where(total > 0, total, 1.0)
    tl.store(OUT + head[:, None] * SIZE + channel, weighted * factor[:, None], is_query[:, None] & (channel < SIZE))
    if LOG_TOTALS is not None:
        tl.store(LOG_TOTALS + head, top + tl.log2(total), is_query)


def attend_runs(
    card: Card,
    queries: Tensor,
    runs: Queries,
    spec: AttentionSpec,
    cache: KVCache,
    batch: Batch,
    log_totals: Tensor | None = None,
) -> None:
    """Replaces the runs' queries with their results, and may give the base 2 logarithm of each softmax's total."""
    tiling, window = choose_tiling(card, spec, queries.dtype, cache), spec.window or 0
    spare_items = -(-PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors // spec.num_kv_heads)
    if card.deterministic:  # spans cannot be fitted to the places, so there are enough for a long context
        spare_items = max(2 * spare_items, 64)
    how = {"GROUP": spec.group, "ROWS": tiling.rows, "WINDOW": window, "COUNTERS": spec.num_kv_heads}
    key = ("tiles", runs.members is None, *how.values())
    if key not in batch.memo:
        batch.memo[key] = tile_work(card, runs, len(queries), spare_items, **how)
    work, places = batch.memo[key], spare_items * spec.num_kv_heads * tiling.rows
    card.launch(
        _prefill,
        (spec.num_kv_heads * len(work.items),),
        QUERIES=queries,
        LOG_TOTALS=log_totals,
        WORK=work.items,
        ARRIVALS=work.arrivals,
        PARTIALS=queries.new_empty(places, padded_size(spec), dtype=torch.float32),
        PARTIAL_SUMS=queries.new_empty(places, 2, dtype=torch.float32),
        STARTS=runs.starts,
        CONTEXT_LENGTHS=runs.context_lengths,
        TABLE_STARTS=runs.table_starts,
        MEMBERS=runs.members,
        BLOCK_TABLE=batch.block_table,
        SINKS=spec.sinks if runs.members is None else None,  # for a shared prefix, decode adds them
        AHEAD=batch.ahead if spec.looks_ahead and runs.members is None else None,
        WINDOW=window,
        CAUSAL=spec.causal and runs.members is None,
        ROWS=tiling.rows,
        TILE=tiling.keys,
        SPANS=card.deterministic,
        DEPENDENT=card.has_dependent_launch,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **cache_arguments(card, spec, cache),
        **score_arguments(spec),
    )
