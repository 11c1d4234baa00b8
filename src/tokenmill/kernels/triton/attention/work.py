"""Cuts a step's sequences into parts of bounded work, on the device, once for all like layers.

An attention program is given one *item* of a list: four integers, of which the first is its sequence and the third a
number of parts. The grid is an upper bound on their number, known from the padded sizes alone, and the items beyond
the last have no parts. The parts of a context are runs of keys. Whichever finishes last merges them, and each has
counters by which it knows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Batch
from tokenmill.kernels.triton.card import Card

ITEMS = tl.constexpr(16)  # that one program lists
SEQUENCES = tl.constexpr(256)  # that it looks through at once
MERGE_COST = tl.constexpr(40.0)  # of one part of a tile, in keys that could be attended to meanwhile
FIRST_SPAN = tl.constexpr(512)
_EIGHTH_SPAN = tl.constexpr((127 + 12) * 8 - 8)  # 8 * FIRST_SPAN, as a float32's exponent and first 3 bits, less 8


class Work(NamedTuple):
    items: Tensor
    arrivals: Tensor  # zeros, which every launch leaves as it found them


class Queries(NamedTuple):
    """Runs of tokens that see the same blocks: the sequences of a batch, or the groups that share a prefix."""

    starts: Tensor
    context_lengths: Tensor
    table_starts: Tensor
    first: Tensor | None  # [1] the runs before this one are left out
    members: Tensor | None = None  # for groups, the token in each place of a run. Their keys lie past its context.


@triton.jit
def load_item(WORK, item):
    return (
        tl.load(WORK + 4 * item),
        tl.load(WORK + 4 * item + 1),
        tl.load(WORK + 4 * item + 2),
        tl.load(WORK + 4 * item + 3),
    )


@triton.jit
def is_last_to_arrive(arrivals, parts):
    tl.debug_barrier()  # every thread's stores come before the one thread's announcement
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == parts - 1
    tl.store(arrivals, 0, is_last)
    return is_last


@triton.jit
def first_visible(position, WINDOW: tl.constexpr):
    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    return first


@triton.jit
def first_to_decode(SKIPPED, sequence, live, position, WINDOW: tl.constexpr):
    first = first_visible(position, WINDOW)
    if SKIPPED is not None:
        first = tl.load(SKIPPED + sequence, live, 0)
    return first


@triton.jit
def span_of(position):
    """*Spans* are parts at fixed positions: eight of FIRST_SPAN keys, then eight to each doubling of the position."""
    as_float = position.to(tl.float32).to(tl.int32, bitcast=True)
    return tl.where(position < 8 * FIRST_SPAN, position // FIRST_SPAN, (as_float >> 20) - _EIGHTH_SPAN)


@triton.jit
def span_start(span):
    as_float = tl.cast((span + _EIGHTH_SPAN) << 20, tl.float32, bitcast=True)
    return tl.where(span < 8, span * FIRST_SPAN, as_float.to(tl.int32))


@triton.jit
def _own(WORK, item, each, counts, items_before, third, fourth):
    """Writes the items that belong to these sequences, each of which has `counts` of them."""
    index = item[:, None] - (items_before + tl.cumsum(counts) - counts)[None, :]
    owns = (index >= 0) & (index < counts[None, :])
    found = (item >= items_before) & (item < items_before + tl.sum(counts))
    tl.store(WORK + 4 * item, tl.sum(tl.where(owns, each[None, :], 0), 1), found)
    tl.store(WORK + 4 * item + 1, tl.sum(tl.where(owns, index, 0), 1), found)
    tl.store(WORK + 4 * item + 2, tl.sum(tl.where(owns, third[None, :], 0), 1), found)
    tl.store(WORK + 4 * item + 3, tl.sum(tl.where(owns, fourth[None, :], 0), 1), found)
    return items_before + tl.sum(counts)


@triton.jit
def _finish(WORK, ARRIVALS, item, num_items, COUNTERS: tl.constexpr):
    tl.store(WORK + 4 * item + 2, 0, item >= num_items)
    for counter in range(COUNTERS):
        tl.store(ARRIVALS + item * COUNTERS + counter, 0)


@triton.jit
def _keys_to_decode(CONTEXT_LENGTHS, SKIPPED, each, num_decoding, TILE: tl.constexpr, WINDOW: tl.constexpr):
    """Cached keys, from the start of the first tile that holds a wanted one."""
    live = each < num_decoding
    position = tl.load(CONTEXT_LENGTHS + each, live, 1) - 1
    first = first_to_decode(SKIPPED, each, live, position, WINDOW)
    return tl.where(live, tl.maximum(position - first // TILE * TILE, 1), 0)


@triton.jit(do_not_specialize=["min_span", "spare_items"])
def _list_decoding(
    WORK, ARRIVALS, CONTEXT_LENGTHS, NUM_DECODING, SKIPPED, min_span, spare_items,
    TILE: tl.constexpr, WINDOW: tl.constexpr, COUNTERS: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    num_decoding = tl.load(NUM_DECODING)
    total, num_items = 0, 0
    for start in range(0, num_decoding, SEQUENCES):
        each = start + tl.arange(0, SEQUENCES)
        total += tl.sum(_keys_to_decode(CONTEXT_LENGTHS, SKIPPED, each, num_decoding, TILE, WINDOW))
    usual_span = tl.maximum(min_span, tl.cdiv(total, spare_items))
    for start in range(0, num_decoding, SEQUENCES):
        each = start + tl.arange(0, SEQUENCES)
        keys = _keys_to_decode(CONTEXT_LENGTHS, SKIPPED, each, num_decoding, TILE, WINDOW)
        wanted_parts = tl.maximum((keys + usual_span // 2) // usual_span, 1)
        span = tl.maximum(tl.cdiv(keys, wanted_parts * TILE), 1) * TILE
        parts = tl.cdiv(keys, span)
        num_items = _own(WORK, item, each, parts, num_items, parts, span)
    _finish(WORK, ARRIVALS, item, num_items, COUNTERS)


def decode_work(card: Card, batch: Batch, skipped: Tensor | None, min_span: int, spare_items: int, **how: Any) -> Work:
    """Items are (sequence, part, parts, keys in a part). Parts are as short as `spare_items` more items allow."""
    # Rounding gives a sequence less than one part more than its share of spare_items.
    work = _empty(batch.slots, len(batch.context_lengths) + spare_items, how["COUNTERS"])
    inputs = (batch.context_lengths, batch.num_decoding, skipped, min_span, spare_items)
    card.launch(_list_decoding, (len(work.arrivals) // ITEMS.value,), *work, *inputs, **how)
    return work


@triton.jit
def _extent(
    STARTS, CONTEXT_LENGTHS, each, first_run, num_runs,
    GROUP: tl.constexpr, ROWS: tl.constexpr, WINDOW: tl.constexpr, OWN_KEYS: tl.constexpr,
):  # fmt: skip
    """Each run's tiles of queries; its first visible key, the first of its own keys, and its end."""
    live = (each >= first_run) & (each < num_runs)
    tokens = tl.load(STARTS + each + 1, live, 0) - tl.load(STARTS + each, live, 0)
    length = tl.load(CONTEXT_LENGTHS + each, live, 0)
    num_cached = length - tokens if OWN_KEYS else length
    return tl.cdiv(tokens * GROUP, ROWS), first_visible(num_cached, WINDOW), num_cached, length


@triton.jit(do_not_specialize=["num_runs", "spare_items"])
def _list_tiles(
    WORK, ARRIVALS, STARTS, CONTEXT_LENGTHS, FIRST_RUN, num_runs, spare_items,
    GROUP: tl.constexpr, ROWS: tl.constexpr, WINDOW: tl.constexpr, OWN_KEYS: tl.constexpr, SPANS: tl.constexpr,
    COUNTERS: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    first_run = 0 if FIRST_RUN is None else tl.load(FIRST_RUN)
    total, num_items, num_places = 0.0, 0, 0
    for start in range(0, num_runs, SEQUENCES):
        each = start + tl.arange(0, SEQUENCES)
        tiles, first, _, end = _extent(
            STARTS, CONTEXT_LENGTHS, each, first_run, num_runs, GROUP, ROWS, WINDOW, OWN_KEYS
        )
        total += tl.sum(tiles.to(tl.float32) * (end - first))
    span = tl.maximum(total / spare_items, 1.0).to(tl.int32)
    for start in range(0, num_runs, SEQUENCES):
        each = start + tl.arange(0, SEQUENCES)
        tiles, first, own, end = _extent(
            STARTS, CONTEXT_LENGTHS, each, first_run, num_runs, GROUP, ROWS, WINDOW, OWN_KEYS
        )
        if SPANS:
            parts = span_of(tl.maximum(end - 1, 0)) - span_of(first) + 1
        else:
            parts = tl.minimum((own - first) // span, tl.sqrt((own - first) / MERGE_COST).to(tl.int32))
        places = tl.where(parts > 1, tiles * parts, 0)
        places_after = num_places + tl.cumsum(places)
        parts = tl.where((parts > 1) & (places_after <= spare_items), parts, 1)
        num_items = _own(WORK, item, each, tiles * parts, num_items, parts, places_after - places)
        num_places += tl.sum(places)
    _finish(WORK, ARRIVALS, item, num_items, COUNTERS)


def tile_work(card: Card, queries: Queries, tokens: int, spare_items: int, **how: Any) -> Work:
    """Items are (run, tile * parts + part, parts, the run's first place among the partial results).

    A tile is ROWS rows of a run's [tokens * GROUP] queries. Where tiles are too few to fill the card, the keys of the
    first runs are cut into parts too, until `spare_items` places are taken. With SPANS, the parts are the spans.
    """
    num_runs = len(queries.starts) - 1
    work = _empty(queries.starts, num_runs + tokens * how["GROUP"] // how["ROWS"] + spare_items, how["COUNTERS"])
    inputs = (queries.starts, queries.context_lengths, queries.first, num_runs, spare_items)
    grid = (len(work.arrivals) // ITEMS.value,)
    card.launch(_list_tiles, grid, *work, *inputs, OWN_KEYS=queries.members is None, SPANS=card.deterministic, **how)
    return work


def _empty(like: Tensor, items: int, counters: int) -> Work:
    whole = -(-items // ITEMS.value) * ITEMS.value
    return Work(like.new_empty(whole, 4)[:items], like.new_empty(whole, counters))
