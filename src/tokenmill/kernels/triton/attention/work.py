"""Cuts a step's sequences into parts of bounded work, on the device, once for all like layers.

An attention program is given one *item* of the list: (sequence, part, parts, span). The grid is an upper bound on
their number, known from the padded sizes alone, and the items beyond the last have no parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Batch
from tokenmill.kernels.triton.card import Card

ITEMS_AT_ONCE = 16
SEQUENCES_AT_ONCE = 256


@triton.jit
def load_item(WORK, item):
    return (
        tl.load(WORK + 4 * item),
        tl.load(WORK + 4 * item + 1),
        tl.load(WORK + 4 * item + 2),
        tl.load(WORK + 4 * item + 3),
    )


@triton.jit
def first_visible(position, WINDOW: tl.constexpr):
    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    return first


@triton.jit
def _sizes(
    QUERY_STARTS, CONTEXT_LENGTHS, sequence, num_decoding, num_sequences,
    DECODE: tl.constexpr, UNIT: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """How much work each sequence has; zero if it belongs to the other kernel."""
    if DECODE:  # cached keys, from the start of the first visible tile of UNIT
        position = tl.load(CONTEXT_LENGTHS + sequence, sequence < num_decoding, 1) - 1
        size = tl.where(
            sequence < num_decoding, tl.maximum(position - first_visible(position, WINDOW) // UNIT * UNIT, 1), 0
        )
    else:  # rows of queries, UNIT for each token
        live = (sequence >= num_decoding) & (sequence < num_sequences)
        size = (tl.load(QUERY_STARTS + sequence + 1, live, 0) - tl.load(QUERY_STARTS + sequence, live, 0)) * UNIT
    return size


@triton.jit(do_not_specialize=["num_sequences", "min_span", "spare_items"])
def _list_work(
    WORK, ARRIVALS, QUERY_STARTS, CONTEXT_LENGTHS, NUM_DECODING, num_sequences, min_span, spare_items,
    DECODE: tl.constexpr, UNIT: tl.constexpr, WINDOW: tl.constexpr, COUNTERS: tl.constexpr,
    ITEMS: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    num_decoding = tl.load(NUM_DECODING)
    span = min_span
    if DECODE:
        total = 0
        for start in range(0, num_decoding, SEQUENCES):
            each = start + tl.arange(0, SEQUENCES)
            total += tl.sum(
                _sizes(QUERY_STARTS, CONTEXT_LENGTHS, each, num_decoding, num_sequences, DECODE, UNIT, WINDOW)
            )
        span = tl.maximum(span, tl.cdiv(tl.cdiv(total, spare_items), UNIT) * UNIT)
        for counter in range(COUNTERS):
            tl.store(ARRIVALS + item * COUNTERS + counter, 0)

    sequence = tl.zeros((ITEMS,), tl.int32)
    part = tl.zeros((ITEMS,), tl.int32)
    parts = tl.zeros((ITEMS,), tl.int32)
    items_before = 0
    for start in range(0, num_sequences, SEQUENCES):
        each = start + tl.arange(0, SEQUENCES)
        sizes = _sizes(QUERY_STARTS, CONTEXT_LENGTHS, each, num_decoding, num_sequences, DECODE, UNIT, WINDOW)
        counts = tl.cdiv(sizes, span)
        index = item[:, None] - (items_before + tl.cumsum(counts) - counts)[None, :]  # within each sequence
        owns = (index >= 0) & (index < counts[None, :])
        sequence += tl.sum(tl.where(owns, each[None, :], 0), 1)
        part += tl.sum(tl.where(owns, index, 0), 1)
        parts += tl.sum(tl.where(owns, counts[None, :], 0), 1)
        items_before += tl.sum(counts)
    tl.store(WORK + 4 * item, sequence)
    tl.store(WORK + 4 * item + 1, part)
    tl.store(WORK + 4 * item + 2, parts)
    tl.store(WORK + 4 * item + 3, span)


def decode_work(
    card: Card, batch: Batch, *, tile: int, min_span: int, spare_items: int, window: int, counters: int
) -> tuple[Tensor, Tensor]:
    """Parts are runs of cached keys, as short as they can be with `spare_items` more items than sequences.

    Returns the list, and for each item `counters` zeros.
    """
    work = _empty_list(batch, spare_items)
    arrivals = torch.empty(_whole_programs(len(work)), counters, dtype=torch.int32, device=work.device)
    _fill(card, batch, work, arrivals, min_span, spare_items, DECODE=True, UNIT=tile, WINDOW=window, COUNTERS=counters)
    return work, arrivals


def prefill_work(card: Card, batch: Batch, *, rows: int, group: int) -> Tensor:
    """Parts are `rows` rows of a sequence's [tokens * group] queries."""
    work = _empty_list(batch, len(batch.token_ids) * group // rows)
    _fill(card, batch, work, None, rows, 0, DECODE=False, UNIT=group, WINDOW=0, COUNTERS=0)
    return work


def _whole_programs(items: int) -> int:
    return int(triton.cdiv(items, ITEMS_AT_ONCE)) * ITEMS_AT_ONCE


def _empty_list(batch: Batch, spare_items: int) -> Tensor:
    # Each sequence has at most one part that is not full, and the full ones number at most spare_items.
    items = len(batch.context_lengths) + spare_items
    return batch.slots.new_empty(_whole_programs(items), 4)[:items]


def _fill(
    card: Card, batch: Batch, work: Tensor, arrivals: Tensor | None, min_span: int, spare_items: int, **constants: int
) -> None:
    card.launch(
        _list_work,
        (triton.cdiv(len(work), ITEMS_AT_ONCE),),
        *(work, arrivals, batch.query_starts, batch.context_lengths, batch.num_decoding),
        *(len(batch.context_lengths), min_span, spare_items),
        ITEMS=ITEMS_AT_ONCE,
        SEQUENCES=SEQUENCES_AT_ONCE,
        **constants,
    )
