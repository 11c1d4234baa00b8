"""The matmul of every expert with the tokens that chose it, in one launch.

Each expert's pairs are cut into tiles. The grid is an upper bound on their number, and a program finds its own from the
experts' counts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card, await_inputs, release_next
from tokenmill.kernels.triton.codes import STEP, operands
from tokenmill.kernels.triton.ending import Ending, store_ended
from tokenmill.kernels.triton.matmul import tile_product, tile_rows

PAIRS_AT_ONCE = 2048  # that a program looks through
TILES_TOGETHER = tl.constexpr(8)  # of pairs: programs that run together then share their weights


class Groups(NamedTuple):
    pairs: Tensor  # int32 [experts, tokens]: each expert's, ascending
    counts: Tensor  # int32 [experts]
    num_chosen: int


class Tiling(NamedTuple):
    rows: int  # of the weight
    pairs: int
    depth: int  # inputs at a time, of plain floats
    num_warps: int
    num_stages: int


def choose_tiling(card: Card, dtype: torch.dtype, stack: Matrix, pairs_each: float) -> Tiling:
    """`pairs_each` is an expert's mean. Tiles are wider than that, so that most experts' weights are read once."""
    if not card.multiplies_on_tensor_cores(dtype):
        return Tiling(32, 16, 32, 4, 1)
    pairs = 16 if pairs_each <= 6 else 32 if pairs_each <= 20 else 64 if pairs_each <= 44 else 128
    if not card.has_room:
        return Tiling(128 if pairs == 128 and stack.encoding is None else 64, min(pairs, 64), 64, 4, 3)
    if stack.encoding is not None:
        return Tiling(64, pairs, 64, 4, 3) if pairs < 128 else Tiling(128, 128, 64, 8 if dtype.itemsize == 1 else 4, 3)
    if pairs <= 32:
        return Tiling(64, pairs, 128, 4, 3)
    if pairs_each > 100 and card.capability == 90:
        return Tiling(256, 128, 64, 8, 4)
    return Tiling(128, pairs, 64, 4, 4 if pairs == 64 else 3)


@triton.jit(do_not_specialize=["tokens"])
def _group(EXPERTS, PAIRS, COUNTS, tokens, CHOSEN: tl.constexpr, SPAN: tl.constexpr, DEPENDENT: tl.constexpr):
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * CHOSEN, SPAN):
        pair = start + tl.arange(0, SPAN)
        is_own = tl.load(EXPERTS + pair, pair < tokens * CHOSEN, -1) == expert
        tl.store(PAIRS + expert * tokens + count + tl.cumsum(is_own.to(tl.int32)) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(COUNTS + expert, count)


def group(card: Card, chosen: Tensor, num_experts: int) -> Groups:
    tokens, num_chosen = chosen.shape
    groups = Groups(chosen.new_empty(num_experts, tokens), chosen.new_empty(num_experts), num_chosen)
    card.launch(
        _group,
        (num_experts,),
        *(chosen, groups.pairs, groups.counts, tokens),
        CHOSEN=num_chosen,
        SPAN=PAIRS_AT_ONCE,
        DEPENDENT=card.has_dependent_launch,
        num_warps=8,
    )
    return groups


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul(
    X, TOKEN_SCALES, BIAS, OUT, PAIRS, COUNTS, tokens, columns, CODES, SCALES, ZEROS, ROW_SCALES, outputs, inputs,
    CODE: tl.constexpr, GROUP: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    COUNT: tl.constexpr, PADDED: tl.constexpr, PAIRS_TO_A_ROW: tl.constexpr, WHOLE_STEPS: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    COLUMNS: tl.constexpr = ROWS // 2 if GATED else ROWS
    each, program, row_tiles = tl.arange(0, PADDED), tl.program_id(0), tl.cdiv(columns, COLUMNS)
    counts = tl.load(COUNTS + each, each < COUNT, 0)
    tiles = tl.cdiv(counts, TILE)
    num_tiles = tl.sum(tiles)
    if program >= num_tiles * row_tiles:
        return
    tile, row_tile = tl.swizzle2d(program // row_tiles, program % row_tiles, num_tiles, row_tiles, TILES_TOGETHER)
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    count = tl.sum(tl.where(each == expert, counts, 0))
    place = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE + tl.arange(0, TILE)
    pair = tl.load(PAIRS + expert * tokens + tl.minimum(place, count - 1))

    first_row = expert * columns * (2 if GATED else 1)
    sums, values = tile_product(
        X, TOKEN_SCALES, pair // PAIRS_TO_A_ROW, CODES, SCALES, ZEROS, ROW_SCALES,
        first_row + tile_rows(row_tile, columns, ROWS, GATED), outputs, inputs, 0, 1,
        CODE, GROUP, GATED, DEPTH, WHOLE_STEPS,
    )  # fmt: skip
    if BIAS is not None:
        BIAS += first_row
    column = row_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    live = (column < columns) & (place < count)[None, :]
    out = OUT + pair.to(tl.int64)[None, :] * columns + column
    store_ended(out, live, sums, values, BIAS, column, columns, KIND, GATED, RESIDUAL)


def multiply(
    card: Card,
    x: Tensor,
    token_scales: Tensor | None,
    stack: Matrix,
    groups: Groups,
    ending: Ending,
    dtype: torch.dtype,
) -> Tensor:
    """A row for each pair. `x` has one for each token or for each pair, and with `token_scales` is FP8."""
    count, tokens = groups.pairs.shape
    num_pairs, outputs = tokens * groups.num_chosen, stack.outputs // count
    tiling = choose_tiling(card, x.dtype, stack, num_pairs / count)
    most_tiles = min(num_pairs, (num_pairs + count * (tiling.pairs - 1)) // tiling.pairs)
    out = x.new_empty(num_pairs, outputs // (1 + stack.gated), dtype=dtype)
    card.launch(
        _grouped_matmul,
        (most_tiles * triton.cdiv(outputs, tiling.rows),),
        *(x, token_scales, stack.bias, out, groups.pairs, groups.counts, tokens, out.shape[1]),
        **operands(stack) | {"CODES": stack.data if token_scales is None else stack.data.view(x.dtype)},
        **ending.constants(stack),
        COUNT=count,
        PADDED=max(triton.next_power_of_2(count), 32),
        PAIRS_TO_A_ROW=num_pairs // len(x),
        WHOLE_STEPS=stack.inputs % (STEP.value if stack.encoding else tiling.depth) == 0,
        ROWS=tiling.rows,
        TILE=tiling.pairs,
        DEPTH=tiling.depth,
        DEPENDENT=card.has_dependent_launch,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return out
