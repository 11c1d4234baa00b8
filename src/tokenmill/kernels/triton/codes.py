"""From codes to weights."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card

STEP, SLAB = tl.constexpr(128), tl.constexpr(32)  # inputs
UNPACKED_ROWS = 64  # by one program


@triton.jit
def _by_group(TABLE, rows, step, slab: tl.constexpr, outputs, GROUP: tl.constexpr):
    """Scales or zero points, which broadcast to [rows, SLAB]."""
    first = TABLE + rows + outputs * step * (STEP // GROUP) + outputs * (slab * SLAB // GROUP)
    values = tl.load(first).to(tl.float32)[:, None]
    if GROUP < SLAB:
        values = tl.where(tl.arange(0, SLAB)[None, :] < GROUP, values, tl.load(first + outputs).to(tl.float32)[:, None])
    return values


@triton.jit
def _from_float16_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def weights_at(
    CODES, SCALES, ZEROS, rows, step, slab: tl.constexpr, steps, outputs, CODE: tl.constexpr, GROUP: tl.constexpr
):
    """float32 [rows, SLAB], without the rows' own scales."""
    place, within = (rows.to(tl.int64) * steps + step)[:, None], tl.arange(0, SLAB)[None, :]
    if CODE == "int4" or CODE == "fp4":  # a step's four slabs share one load
        codes = tl.load(CODES + place * SLAB + within).to(tl.int32) >> 4 * slab & 15
    else:
        codes = tl.load(CODES + place * STEP + slab * SLAB + within).to(tl.int32)
    # A small float's fields, put at the ends of a float16's, make a number that is too small by a power of two.
    if CODE == "fp4":
        weights = _from_float16_bits((codes & 8) << 12 | (codes & 7) << 9) * 2**14
    elif CODE == "fp8":
        weights = _from_float16_bits((codes & 128) << 8 | (codes & 127) << 7) * 2**8
    elif ZEROS is not None:
        weights = codes.to(tl.float32) - _by_group(ZEROS, rows, step, slab, outputs, GROUP)
    else:
        weights = codes.to(tl.float32) - (8 if CODE == "int4" else 0)
    if SCALES is not None:
        weights *= _by_group(SCALES, rows, step, slab, outputs, GROUP)
    return weights


def operands(matrix: Matrix) -> dict[str, Any]:
    """The arguments by which a kernel knows a matrix. One of plain floats has no CODE."""
    encoding = matrix.encoding
    return {
        "CODES": matrix.data,
        "SCALES": encoding and encoding.scales,
        "ZEROS": encoding and encoding.zeros,
        "ROW_SCALES": encoding and encoding.row_scales,
        "outputs": matrix.outputs,
        "inputs": matrix.inputs,
        "CODE": encoding and encoding.code,
        "GROUP": encoding and encoding.group_size,
    }


@triton.jit(do_not_specialize=["count"])
def _unpack(
    IDS,
    OUT,
    count,
    CODES,
    SCALES,
    ZEROS,
    ROW_SCALES,
    outputs,
    inputs,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    steps = tl.cdiv(inputs, STEP)
    step, place = tl.program_id(0) % steps, tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(place, count - 1)
    if IDS is not None:
        rows = tl.load(IDS + rows)
    row_scales = tl.load(ROW_SCALES + rows)[:, None]
    for slab in tl.static_range(STEP // SLAB):
        weights = weights_at(CODES, SCALES, ZEROS, rows, step, slab, steps, outputs, CODE, GROUP) * row_scales
        column = tl.arange(0, SLAB)[None, :] + step * STEP + slab * SLAB
        tl.store(
            OUT + place.to(tl.int64)[:, None] * inputs + column, weights, (place < count)[:, None] & (column < inputs)
        )


def unpack(card: Card, matrix: Matrix, dtype: torch.dtype, ids: Tensor | None = None) -> Matrix:
    """All rows, or those at `ids`. The columns stay in the order of the codes."""
    count = matrix.outputs if ids is None else len(ids)
    out = matrix.data.new_empty(count, matrix.inputs, dtype=dtype)
    grid = (triton.cdiv(count, UNPACKED_ROWS) * triton.cdiv(matrix.inputs, STEP.value),)
    card.launch(_unpack, grid, ids, out, count, **operands(matrix), ROWS=UNPACKED_ROWS)
    return replace(matrix, data=out, outputs=count, encoding=None)
