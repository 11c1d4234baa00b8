"""Adapters in two kernels around the base matmul: `shrink` to the rank, then `expand`, which also ends the product.

A program takes one tile of the routing, so its tokens share their factors and meet them on the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Adapters, Matrix
from tokenmill.kernels.triton.card import Card, await_inputs, release_next
from tokenmill.kernels.triton.ending import Ending, store_ended

RANKS = tl.constexpr(16)  # taken at a time; slots are allocated in such multiples
MAX_SLICES = 8


@triton.jit
def _tile(TILE_SLOTS, TILE_TOKENS, SLOT_RANKS, TILE: tl.constexpr):
    """Its slot, that slot's rank, and its tokens. No kernel writes these, so they may be read before the wait."""
    slot = tl.load(TILE_SLOTS + tl.program_id(1))
    tokens = tl.load(TILE_TOKENS + tl.program_id(1) * TILE + tl.arange(0, TILE))
    return slot.to(tl.int64), tl.load(SLOT_RANKS + slot, slot >= 0, 0), tokens.to(tl.int64)[:, None]


@triton.jit
def _shrink(
    X,
    DOWN,
    OUT,
    TILE_SLOTS,
    TILE_TOKENS,
    SLOT_RANKS,
    INPUTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SLICES: tl.constexpr,
    IS_TABLE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    release_next(DEPENDENT)
    slot, rank, tokens = _tile(TILE_SLOTS, TILE_TOKENS, SLOT_RANKS, TILE)
    first, own_slice = tl.program_id(0) * RANKS, tl.program_id(2)  # `first` counts through the ranks of every part
    await_inputs(DEPENDENT)
    if first % MAX_RANK < rank:
        down = DOWN + (slot * PARTS * MAX_RANK + first + tl.arange(0, RANKS))[None, :] * INPUTS
        if IS_TABLE:  # X holds token ids
            sums = tl.load(down + tl.load(X + tokens, tokens >= 0, 0)).to(tl.float32)
        else:
            STEPS: tl.constexpr = (INPUTS + SPAN * SLICES - 1) // (SPAN * SLICES)
            sums = tl.zeros([TILE, RANKS], tl.float32)
            for step in range(STEPS):
                at = (own_slice * STEPS + step) * SPAN + tl.arange(0, SPAN)
                x = tl.load(X + tokens * INPUTS + at[None, :], (tokens >= 0) & (at < INPUTS)[None, :], 0.0)
                sums = tl.dot(x, tl.load(down + at[:, None], (at < INPUTS)[:, None], 0.0), sums, input_precision="ieee")
        out = OUT + (tokens * SLICES + own_slice) * (PARTS * MAX_RANK) + first + tl.arange(0, RANKS)[None, :]
        tl.store(out, sums, tokens >= 0)


def shrink(card: Card, x: Tensor, adapters: Adapters) -> Tensor:
    """float32 [tokens, slices to be summed, parts * rank], from activations or from token ids."""
    slots, (_, tile_slots, tile_tokens) = adapters
    _, parts, max_rank, inputs = slots.down.shape
    is_table, tile = x.ndim == 1, tile_tokens.shape[1]
    # A few tokens make few tiles, and then only slices of the inputs give every multiprocessor work.
    slices = 1 if is_table or (len(x) > 4096 and not card.deterministic) else min(triton.cdiv(inputs, 1024), MAX_SLICES)
    out = slots.gains.new_empty(len(x), slices, parts * max_rank, dtype=torch.float32)
    on_tensor_cores = card.multiplies_on_tensor_cores(slots.down.dtype)
    card.launch(
        _shrink,
        (parts * max_rank // RANKS.value, len(tile_slots), slices),
        *(x, slots.down, out, tile_slots, tile_tokens, slots.ranks),
        INPUTS=inputs,
        MAX_RANK=max_rank,
        PARTS=parts,
        SLICES=slices,
        IS_TABLE=is_table,
        TILE=tile,
        SPAN=(256 if tile == 16 and not card.deterministic else 128) if on_tensor_cores else 64,
        DEPENDENT=card.has_dependent_launch,
        num_stages=4 if on_tensor_cores else 1,
    )
    return out


@triton.jit
def _adapted(
    PRODUCT,
    SHRUNK,
    UP,
    GAINS,
    slot,
    rank,
    tokens,
    first,
    end,
    BOUNDS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SLICES: tl.constexpr,
    SPAN: tl.constexpr,
):
    """float32 [tokens, SPAN] of the product's outputs from `first`, up to `end`."""
    PARTS: tl.constexpr = len(BOUNDS) - 1
    OUTPUTS: tl.constexpr = BOUNDS[PARTS]
    output = first + tl.arange(0, SPAN)[None, :]
    y = tl.load(PRODUCT + tokens * OUTPUTS + output, (tokens >= 0) & (output < end), 0.0).to(tl.float32)
    gains = tl.load(GAINS + slot * OUTPUTS + output, (rank > 0) & (output < end), 1.0)
    for part in tl.static_range(PARTS):
        if (first < BOUNDS[part + 1]) & (first + SPAN > BOUNDS[part]):
            in_part = (output >= BOUNDS[part]) & (output < BOUNDS[part + 1])
            for start in tl.range(0, rank, RANKS, num_stages=1):
                ranks = start + tl.arange(0, RANKS)
                shrunk = tl.zeros([tokens.shape[0], RANKS], tl.float32)
                for index in tl.static_range(SLICES):
                    at = ((tokens * SLICES + index) * PARTS + part) * MAX_RANK + ranks[None, :]
                    shrunk += tl.load(SHRUNK + at, tokens >= 0, 0.0)
                up = tl.load(UP + (slot * OUTPUTS + output) * MAX_RANK + ranks[:, None], in_part, 0.0)
                y = tl.dot(shrunk.to(up.dtype), up, y, input_precision="ieee")
    return y * gains


@triton.jit
def _expand(
    PRODUCT,
    SHRUNK,
    UP,
    GAINS,
    BIAS,
    OUT,
    TILE_SLOTS,
    TILE_TOKENS,
    SLOT_RANKS,
    BOUNDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SLICES: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    release_next(DEPENDENT)
    slot, rank, tokens = _tile(TILE_SLOTS, TILE_TOKENS, SLOT_RANKS, TILE)
    has_work = tl.load(TILE_TOKENS + tl.program_id(1) * TILE) >= 0
    if BIAS is None and KIND == "identity" and not RESIDUAL:  # OUT is PRODUCT
        has_work = rank > 0
    await_inputs(DEPENDENT)
    if has_work:
        first = tl.program_id(0) * SPAN
        y = _adapted(PRODUCT, SHRUNK, UP, GAINS, slot, rank, tokens, first, COLUMNS, BOUNDS, MAX_RANK, SLICES, SPAN)
        values = y
        if GATED:
            values = _adapted(
                PRODUCT,
                SHRUNK,
                UP,
                GAINS,
                slot,
                rank,
                tokens,
                COLUMNS + first,
                2 * COLUMNS,
                BOUNDS,
                MAX_RANK,
                SLICES,
                SPAN,
            )
        column = first + tl.arange(0, SPAN)[None, :]
        live = (tokens >= 0) & (column < COLUMNS)
        store_ended(OUT + tokens * COLUMNS + column, live, y, values, BIAS, column, COLUMNS, KIND, GATED, RESIDUAL)


def expand(card: Card, product: Tensor, shrunk: Tensor, adapters: Adapters, matrix: Matrix, ending: Ending) -> Tensor:
    """`product` is the bare matrix's, and may be overwritten."""
    slots, (_, tile_slots, tile_tokens) = adapters
    out = ending.output(product, matrix) if matrix.gated or ending.residual is not None else product
    span = 256 if tile_tokens.shape[1] == 16 and card.multiplies_on_tensor_cores(slots.up.dtype) else 64
    card.launch(
        _expand,
        (triton.cdiv(out.shape[1], span), len(tile_slots)),
        *(product, shrunk, slots.up, slots.gains, matrix.bias, out, tile_slots, tile_tokens, slots.ranks),
        BOUNDS=slots.part_bounds,
        COLUMNS=out.shape[1],
        MAX_RANK=slots.up.shape[2],
        SLICES=shrunk.shape[1],
        **ending.constants(matrix),
        TILE=tile_tokens.shape[1],
        SPAN=span,
        DEPENDENT=card.has_dependent_launch,
    )
    return out
