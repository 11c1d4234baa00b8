"""The matmul for what cuBLAS cannot do: reading codes, and summing in an order that ignores the number of tokens.

It computes the transposed product, weights @ x.T: tensor cores take their left operand from registers, which is where
the decoded weights are. FP8 weights that allow it meet activations rounded to FP8, and need no decoding.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card, await_inputs, release_next
from tokenmill.kernels.triton.codes import SLAB, STEP, operands, weights_at
from tokenmill.kernels.triton.ending import Ending, end, store_ended

DENSE_STEP = tl.constexpr(64)  # inputs
TOKEN_TILES_TOGETHER = tl.constexpr(16)  # programs that run together then share their rows of x and their weights


class Tiling(NamedTuple):
    rows: int  # of the weight
    tokens: int
    parts: int  # of the inputs. More than one gives a narrow product enough programs, and needs a kernel to sum them.
    num_warps: int
    num_stages: int


def choose_tiling(card: Card, x: Tensor, matrix: Matrix) -> Tiling:
    def programs(rows: int, tokens: int) -> int:
        return -(-matrix.outputs // rows) * -(-len(x) // tokens)

    on_tensor_cores = card.multiplies_on_tensor_cores(x.dtype)
    if matrix.encoding is None and on_tensor_cores and programs(128, 128) >= card.multiprocessors and len(x) > 64:
        return Tiling(128, 128 if card.has_room else 64, 1, 4, 3)
    if x.dtype.itemsize > 1:
        rows, tokens, stages = (64, 16 if len(x) <= 16 else 64, 3) if on_tensor_cores else (32, 16, 1)
        has_room = 2 * programs(rows, tokens) <= card.multiprocessors and matrix.inputs >= 2048
        return Tiling(rows, tokens, 4 if has_room and not card.deterministic else 1, 4, stages)

    # FP8: the largest tile that still gives most multiprocessors a program. Scales by group double the sums.
    most_parts = 2 if matrix.inputs >= 8192 and not card.deterministic else 1
    has_groups = matrix.encoding is not None and matrix.encoding.scales is not None
    tiling = Tiling(64, 32, 1, 4, 6)
    for rows, tokens, warps, stages in (64, 64, 4, 5), (128, 128, 8, 5), (128, 256, 8, 4):
        stages = min(stages, card.shared_bytes // ((rows + tokens + 8) * STEP.value))
        is_busy = rows == 64 or programs(rows, tokens) * most_parts >= 0.7 * card.multiprocessors
        if is_busy and len(x) > tokens // 2 and stages >= 3 and not (has_groups and tokens > 128):
            tiling = Tiling(rows, tokens, 1, warps, stages)
    places = card.multiprocessors * (2 if tiling.rows == 64 else 1)
    return tiling._replace(parts=most_parts) if programs(*tiling[:2]) * most_parts <= places else tiling


@triton.jit
def _inputs_at(x_rows, at, inputs, WHOLE_STEPS: tl.constexpr):
    return tl.load(x_rows + at[:, None]) if WHOLE_STEPS else tl.load(x_rows + at[:, None], at[:, None] < inputs, 0.0)


@triton.jit
def tile_rows(row_tile, columns, ROWS: tl.constexpr, GATED: tl.constexpr):
    """The rows of the weight that a tile multiplies. Those past the end wrap round, and are never stored."""
    index = tl.arange(0, ROWS)
    if GATED:  # 8 gates, then their 8 values: in the tensor cores' layout, one thread then holds both
        rows = (row_tile * (ROWS // 2) + index // 16 * 8 + index % 8) % columns + index // 8 % 2 * columns
    else:
        rows = (row_tile * ROWS + index) % columns
    return rows


@triton.jit
def tile_product(
    X, TOKEN_SCALES, token, CODES, SCALES, ZEROS, ROW_SCALES, rows, outputs, inputs, part, parts,
    CODE: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, DEPTH: tl.constexpr, WHOLE_STEPS: tl.constexpr,
):  # fmt: skip
    """The sums and, if GATED, their values, as [columns, tokens]. Plain floats are taken DEPTH inputs at a time."""
    ROWS: tl.constexpr = rows.shape[0]
    TOKENS: tl.constexpr = token.shape[0]
    steps = tl.cdiv(inputs, DEPTH if CODE is None else STEP)
    x_rows = X + token.to(tl.int64)[None, :] * inputs
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range(part * steps // parts, (part + 1) * steps // parts):
        if CODE is None:
            at = tl.arange(0, DEPTH) + step * DEPTH
            weights = _inputs_at(CODES + rows.to(tl.int64)[None, :] * inputs, at, inputs, WHOLE_STEPS).T
            sums = tl.dot(weights, _inputs_at(x_rows, at, inputs, WHOLE_STEPS), sums, input_precision="ieee")
        elif TOKEN_SCALES is None:
            for slab in tl.static_range(STEP // SLAB):
                x = _inputs_at(x_rows, tl.arange(0, SLAB) + step * STEP + slab * SLAB, inputs, WHOLE_STEPS)
                weights = weights_at(CODES, SCALES, ZEROS, rows, step, slab, steps, outputs, CODE, GROUP)
                sums = tl.dot(weights.to(x.dtype), x, sums, input_precision="ieee")
        else:
            at = tl.arange(0, STEP) + step * STEP
            x = _inputs_at(x_rows, at, inputs, WHOLE_STEPS)
            codes = tl.load(CODES + (rows.to(tl.int64) * steps * STEP)[:, None] + at[None, :])
            if SCALES is None:
                sums = tl.dot(codes, x, sums)
            else:
                sums += tl.dot(codes, x) * tl.load(SCALES + step * outputs + rows).to(tl.float32)[:, None]

    if ROW_SCALES is not None:
        sums *= tl.load(ROW_SCALES + rows)[:, None]
    if TOKEN_SCALES is not None:
        sums *= tl.load(TOKEN_SCALES + token)[None, :]
    values = sums
    if GATED:
        sums, values = sums.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).reshape(ROWS // 2, TOKENS, 2).split()
    return sums, values


@triton.jit(do_not_specialize=["tokens", "parts"])
def _matmul(
    X, TOKEN_SCALES, BIAS, OUT, tokens, parts, columns, CODES, SCALES, ZEROS, ROW_SCALES, outputs, inputs,
    CODE: tl.constexpr, GROUP: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    WHOLE_STEPS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    COLUMNS: tl.constexpr = ROWS // 2 if GATED else ROWS
    row_tiles, token_tiles = tl.cdiv(columns, COLUMNS), tl.cdiv(tokens, TOKENS)
    program, part = tl.program_id(0), tl.program_id(1)
    token_tile, row_tile = tl.swizzle2d(
        program // row_tiles, program % row_tiles, token_tiles, row_tiles, TOKEN_TILES_TOGETHER
    )
    rows, token = tile_rows(row_tile, columns, ROWS, GATED), token_tile * TOKENS + tl.arange(0, TOKENS)
    await_inputs(DEPENDENT)
    sums, values = tile_product(
        X, TOKEN_SCALES, token % tokens, CODES, SCALES, ZEROS, ROW_SCALES, rows, outputs, inputs, part, parts,
        CODE, GROUP, GATED, DENSE_STEP, WHOLE_STEPS,
    )  # fmt: skip
    column = row_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    out = OUT + (token.to(tl.int64) * parts + part)[None, :] * columns + column
    live = (column < columns) & (token < tokens)[None, :]
    store_ended(out, live, sums, values, BIAS, column, columns, KIND, GATED, RESIDUAL)


def multiply(card: Card, x: Tensor, token_scales: Tensor | None, matrix: Matrix, ending: Ending, out: Tensor) -> Tensor:
    """With `token_scales`, x is FP8."""
    tiling = choose_tiling(card, x, matrix)

    def launch(matrix: Matrix, ending: Ending, into: Tensor) -> Tensor:
        codes = matrix.data if token_scales is None else matrix.data.view(x.dtype)
        card.launch(
            _matmul,
            (triton.cdiv(matrix.outputs, tiling.rows) * triton.cdiv(len(x), tiling.tokens), tiling.parts),
            *(x, token_scales, matrix.bias, into, len(x), tiling.parts, into.shape[-1]),
            **operands(matrix) | {"CODES": codes},
            **ending.constants(matrix),
            WHOLE_STEPS=matrix.inputs % STEP.value == 0,
            ROWS=tiling.rows,
            TOKENS=tiling.tokens,
            DEPENDENT=card.has_dependent_launch,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        return into

    if tiling.parts == 1:
        return launch(matrix, ending, out)
    parts = out.new_empty(len(x), tiling.parts, matrix.outputs, dtype=torch.float32)
    return end(card, launch(replace(matrix, bias=None, gated=False), Ending(), parts), matrix, ending, out)
