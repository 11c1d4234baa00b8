"""Attention for sequences with one new token, in one kernel: norm, rotation, cache store, softmax and merge.

The query heads that share a key head are the rows of one tile, so that keys and values are read once. A context is
cut into parts (see `work`); whichever part finishes last merges them all, always in the same order.
A prefix that several sequences share is left out: its result is in the output already, and is folded in.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention.cache import (
    cache_arguments,
    cache_offset,
    load_tile,
    padded_size,
    prefetch,
    store_heads,
    to_meet_cache,
    widened,
)
from tokenmill.kernels.triton.attention.heads import head_arguments, head_factors, prepared_heads, prepared_pairs
from tokenmill.kernels.triton.attention.softmax import (
    NO_SCORE,
    Tiling,
    accumulate,
    capped,
    fold,
    score_arguments,
    with_sinks,
)
from tokenmill.kernels.triton.attention.work import decode_work, first_to_decode, is_last_to_arrive, load_item
from tokenmill.kernels.triton.card import Card, await_inputs, release_next

ROWS = 16  # the fewest that tl.dot takes


class Strategy(NamedTuple):
    tiling: Tiling
    programs_per_multiprocessor: int  # to aim for, by cutting contexts into parts
    min_span: int  # of a part, in keys, roughly
    preload: bool  # while the kernel before still runs, fetch the first tile into registers, and not just into L2


def choose_strategy(card: Card, spec: AttentionSpec, dtype: torch.dtype, cache: KVCache, sequences: int) -> Strategy:
    padded = padded_size(spec)
    if not card.multiplies_on_tensor_cores(dtype):
        return Strategy(Tiling(ROWS, 16, 4, 1), 4, 64, preload=False)
    if padded > 256:
        return Strategy(Tiling(ROWS, 32 if card.has_room else 16, 8, 3), min(sequences, 2), 64, preload=False)
    wide = Tiling(ROWS, 64 if padded <= 128 else 32, 4, 5 if card.has_room else 3)
    if cache.is_fp8:  # widening takes time, so more programs must be waiting for memory
        return Strategy(wide, 3, 128, preload=False)
    if sequences * spec.num_kv_heads <= card.multiprocessors:  # too few to fill the card: latency decides
        # Several programs to a multiprocessor keep memory busier, but for one sequence would make a long merge.
        return Strategy(wide, min(sequences, 3), 64, preload=True)
    return Strategy(Tiling(ROWS, 32, 2, 5) if padded <= 128 else wide, 4, 384, preload=False)


@triton.jit
def _decode(
    QKV, OUT, KEYS, VALUES, WORK, ARRIVALS, PARTIALS, LOG_TOTALS, CONTEXT_LENGTHS, TABLE_STARTS, BLOCK_TABLE,
    SKIPPED, PREFIX_LOG_TOTALS, POSITIONS, SLOTS, ROTARY, QUERY_GAIN, QUERY_BIAS, KEY_GAIN, KEY_BIAS,
    SINKS, eps, scale, key_scale, value_scale, CAP: tl.constexpr, MANTISSA: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    PAIRS: tl.constexpr, NORM: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    NORMED_VALUES: tl.constexpr, PROJECTIONS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_PARTS: tl.constexpr, PRELOAD: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One part of one sequence, for up to ROWS query heads of one key head."""
    release_next(DEPENDENT)
    item = tl.program_id(1)
    sequence, part, parts, span = load_item(WORK, item)
    if parts == 0:
        if item == 0:  # nothing is decoding, but some program must wait
            await_inputs(DEPENDENT)
        return
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, first_row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    row, channel = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    head, live = kv_head * GROUP + row, (row < GROUP) & (channel < SIZE)

    # Earlier steps wrote the cached keys, so all of this may be read before the projection has finished.
    num_cached = tl.load(CONTEXT_LENGTHS + sequence) - 1
    first = first_to_decode(SKIPPED, sequence, True, num_cached, WINDOW)
    start = first // TILE * TILE + part * span
    end = tl.minimum(start + span, num_cached)
    blocks = BLOCK_TABLE + tl.load(TABLE_STARTS + sequence)
    position, slot = tl.load(POSITIONS + sequence), tl.load(SLOTS + sequence)
    q_straight, q_crossed, q_offset = head_factors(ROTARY, position, QUERY_GAIN, QUERY_BIAS, SIZE, PADDED, PAIRS)
    k_straight, k_crossed, k_offset = head_factors(ROTARY, position, KEY_GAIN, KEY_BIAS, SIZE, PADDED, PAIRS)
    if PRELOAD:
        first_keys, first_values = load_tile(
            KEYS, VALUES, blocks, kv_head, start, first, end, KV_HEADS, BLOCK, SIZE, PADDED, MANTISSA, TILE, True
        )
    elif DEPENDENT:
        prefetch(KEYS, VALUES, blocks, kv_head, start, end, KV_HEADS, BLOCK, SIZE, PADDED)
    await_inputs(DEPENDENT)

    QKV += sequence.to(tl.int64) * WIDTH  # a decoding sequence's index is its token's
    queries = prepared_heads(
        QKV + head * STRIDE, row < GROUP, q_straight, q_crossed, q_offset, eps, SIZE, PADDED, PAIRS, NORM
    )

    # The last part, which is the shortest, stores the new key and value, and begins its softmax with them.
    is_last = part == parts - 1
    at = cache_offset(slot // BLOCK, kv_head, slot % BLOCK, KV_HEADS, BLOCK, SIZE) + channel
    if PROJECTIONS == "q":
        key = widened(tl.load(KEYS + at, channel < SIZE, 0.0), MANTISSA).to(tl.float32)
        value = widened(tl.load(VALUES + at, channel < SIZE, 0.0), MANTISSA).to(tl.float32)
    else:
        key, value = prepared_pairs(
            QKV + HEADS * STRIDE + kv_head * SIZE + tl.zeros((1, 1), tl.int32), True, k_straight, k_crossed, k_offset,
            eps, KV_HEADS, SIZE, PADDED, PAIRS, NORM, NORMED_VALUES, PROJECTIONS,
        )  # fmt: skip
        key = store_heads(KEYS + at, key, is_last & (first_row == 0) & (channel < SIZE), key_scale, MANTISSA)
        value = store_heads(VALUES + at, value, is_last & (first_row == 0) & (channel < SIZE), value_scale, MANTISSA)
    queries, scale = to_meet_cache(queries, MANTISSA), scale * key_scale
    top = tl.where(is_last, capped(tl.sum(queries.to(tl.float32) * key, 1), scale, CAP, True) * scale, NO_SCORE)
    total = tl.zeros((ROWS,), tl.float32) + is_last.to(tl.float32)
    weighted = total[:, None] * value
    weighted, top, total = with_sinks(
        weighted, top, total, SINKS, head.reshape(ROWS), is_last & (row.reshape(ROWS) < GROUP)
    )
    OUT += sequence.to(tl.int64) * HEADS * SIZE
    if SKIPPED is not None:
        has_prefix = is_last & (first > 0)
        prefix = tl.load(OUT + head * SIZE + channel, has_prefix & live, 0.0).to(tl.float32) / value_scale
        prefix_top = tl.load(PREFIX_LOG_TOTALS + sequence * HEADS + head, has_prefix & (row < GROUP), NO_SCORE)
        weighted, top, total = fold(weighted, top, total, prefix, prefix_top.reshape(ROWS), has_prefix.to(tl.float32))

    if PRELOAD:
        seen = start + tl.arange(0, TILE)[None, :]
        visible = (seen >= first) & (seen < end)
        weighted, top, total = accumulate(
            weighted, top, total, queries, first_keys, first_values, visible, scale, CAP, True
        )
        start += TILE
    for tile in range(start, end, TILE):
        keys, values = load_tile(
            KEYS, VALUES, blocks, kv_head, tile, first, end, KV_HEADS, BLOCK, SIZE, PADDED, MANTISSA, TILE, True
        )
        seen = tile + tl.arange(0, TILE)[None, :]
        visible = (seen >= first) & (seen < end)
        weighted, top, total = accumulate(weighted, top, total, queries, keys, values, visible, scale, CAP, True)

    weighted *= value_scale
    if parts == 1:
        tl.store(OUT + head * SIZE + channel, weighted / total[:, None], live)
    else:
        tl.store(PARTIALS + (item * HEADS + head) * SIZE + channel, weighted / total[:, None], live)
        tl.store(LOG_TOTALS + item * HEADS + head, (top + tl.log2(total))[:, None], row < GROUP)
        if is_last_to_arrive(ARRIVALS + (item - part) * tl.num_programs(0) + tl.program_id(0), parts):
            _merge(
                OUT, PARTIALS, LOG_TOTALS, item - part, parts, kv_head, first_row,
                HEADS, GROUP, SIZE, PADDED, MERGE_ROWS, MERGE_PARTS,
            )  # fmt: skip


@triton.jit
def _merge(
    OUT, PARTIALS, LOG_TOTALS, first_item, parts, kv_head, first_row,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """The mean of the parts' results, each weighted by its softmax total. PARTS of them are loaded at once."""
    element = tl.arange(0, ROWS * PADDED)
    row, channel = first_row + element // PADDED, element % PADDED
    head, live = kv_head * GROUP + row, (row < GROUP) & (channel < SIZE)
    top = tl.full((ROWS * PADDED,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS * PADDED,), tl.float32)
    weighted = tl.zeros((ROWS * PADDED,), tl.float32)
    for start in tl.range(0, parts, PARTS, num_stages=1):
        for part in tl.static_range(PARTS):
            at, used = (first_item + start + part) * HEADS + head, (start + part < parts) & live
            # .cg reads past this multiprocessor's own cache, which other programs' stores do not reach.
            log_total = tl.load(LOG_TOTALS + at, used, -float("inf"), cache_modifier=".cg")
            partial = tl.load(PARTIALS + at * SIZE + channel, used, 0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, log_total)
            weight, shrink = tl.exp2(log_total - new_top), tl.exp2(top - new_top)
            weighted, top, total = weighted * shrink + weight * partial, new_top, total * shrink + weight
    tl.store(OUT + head * SIZE + channel, weighted / tl.where(live, total, 1.0), live)


def attend_decoding(
    card: Card,
    qkv: Tensor,
    out: Tensor,
    spec: AttentionSpec,
    cache: KVCache,
    batch: Batch,
    skipped: Tensor | None = None,
    prefix_log_totals: Tensor | None = None,
) -> None:
    strategy = choose_strategy(card, spec, qkv.dtype, cache, len(batch.context_lengths))
    tiling, window = strategy.tiling, spec.window or 0
    programs_per_item = spec.num_kv_heads * triton.cdiv(spec.group, ROWS)

    key = ("decode", strategy, programs_per_item, window)
    is_listed = key in batch.memo
    if not is_listed:
        spare_items = max(1, strategy.programs_per_multiprocessor * card.multiprocessors // programs_per_item)
        how = {"TILE": tiling.keys, "WINDOW": window, "COUNTERS": programs_per_item}
        batch.memo[key] = decode_work(card, batch, skipped, strategy.min_span, spare_items, **how)
    work, arrivals = batch.memo[key]
    merge_rows = min(triton.next_power_of_2(spec.group), ROWS)
    card.launch(
        _decode,
        (programs_per_item, len(work)),
        QKV=qkv,
        OUT=out,
        WORK=work,
        ARRIVALS=arrivals,
        PARTIALS=qkv.new_empty(len(work), spec.num_heads, spec.head_size, dtype=torch.float32),
        LOG_TOTALS=qkv.new_empty(len(work), spec.num_heads, dtype=torch.float32),
        CONTEXT_LENGTHS=batch.context_lengths,
        TABLE_STARTS=batch.table_starts,
        BLOCK_TABLE=batch.block_table,
        SKIPPED=skipped,
        PREFIX_LOG_TOTALS=prefix_log_totals,
        SINKS=spec.sinks,
        WINDOW=window,
        ROWS=ROWS,
        TILE=tiling.keys,
        MERGE_ROWS=merge_rows,
        MERGE_PARTS=min(max(2048 * tiling.warps // (merge_rows * padded_size(spec)), 1), 16),
        PRELOAD=strategy.preload,
        # The list is read before the wait, so its first reader is launched in the ordinary way, after it is whole.
        DEPENDENT=card.has_dependent_launch and is_listed,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **cache_arguments(card, spec, cache),
        **head_arguments(spec, batch),
        **score_arguments(spec),
    )
