"""From codes to weights."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card

STEP = tl.constexpr(128)  # inputs
UNPACKED_ROWS = 16  # by one program


@triton.jit
def _by_group(TABLE, rows, step, outputs, GROUP: tl.constexpr):
    """[rows, STEP] of scales or zero points."""
    GROUPS: tl.constexpr = STEP // GROUP
    values = tl.load(TABLE + (tl.arange(0, GROUPS) + step * GROUPS)[None, :] * outputs + rows[:, None])
    return tl.broadcast_to(values[:, :, None], [rows.shape[0], GROUPS, GROUP]).reshape(rows.shape[0], STEP)


@triton.jit
def _int4_in_pairs(words, shifts, zeros, scales):
    """Two at a time. A nibble in the mantissa of 128 (or 1024) adds itself to it, and taking that away is exact."""
    if scales.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            """{.reg .b32 code, zero;
            shr.u32 code, $1, $2; lop3.b32 code, code, 0x000f000f, 0x43004300, 0xea;
            mov.b32 zero, 0xbf80bf80; fma.rn.bf16x2 code, $4, zero, code;
            mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, code, $5, zero;}""",
            "=r,r,r,r,r,r",
            [words, shifts, (zeros + 128).to(tl.bfloat16), scales],
            tl.bfloat16,
            True,
            2,
        )
    else:
        return tl.inline_asm_elementwise(
            """{.reg .b32 code;
            shr.u32 code, $1, $2; lop3.b32 code, code, 0x000f000f, 0x64006400, 0xea;
            sub.f16x2 code, code, $4; mul.f16x2 $0, code, $5;}""",
            "=r,r,r,r,r,r",
            [words, shifts, (zeros + 1024).to(tl.float16), scales],
            tl.float16,
            True,
            2,
        )


@triton.jit
def weights_at(
    CODES, SCALES, ZEROS, rows, step, steps, outputs, CODE: tl.constexpr, GROUP: tl.constexpr, PAIRS: tl.constexpr
):
    """[rows, STEP], without the rows' own scales: in float32, or with PAIRS in the dtype of SCALES."""
    ROWS: tl.constexpr = rows.shape[0]
    if ZEROS is not None:
        zeros = _by_group(ZEROS, rows, step, outputs, GROUP).to(tl.float32)
    else:
        zeros = tl.full([ROWS, STEP], 8 if CODE == "int4" else 0, tl.float32)
    if CODE == "int4" or CODE == "fp4":
        words = tl.load(CODES + (rows.to(tl.int64) * steps * 32)[:, None] + (step * 32 + tl.arange(0, 32))[None, :])
        words = tl.broadcast_to(words[:, None, :], [ROWS, 4, 32]).reshape(ROWS, STEP)
        shifts = tl.broadcast_to(4 * tl.arange(0, 4)[None, :, None], [ROWS, 4, 32]).reshape(ROWS, STEP)
        codes = words.to(tl.int32) >> shifts & 15
    else:
        at = (rows.to(tl.int64) * steps * STEP)[:, None] + (tl.arange(0, STEP) + step * STEP)[None, :]
        codes = tl.load(CODES + at).to(tl.int32)
    if PAIRS:
        weights = _int4_in_pairs(words, shifts, zeros, _by_group(SCALES, rows, step, outputs, GROUP))
    else:
        # A small float's fields, put at the ends of a float16's, make a number that is too small by a power of two.
        if CODE == "fp4":
            weights = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(
                tl.float32
            ) * 2**14
        elif CODE == "fp8":
            weights = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(
                tl.float32
            ) * 2**8
        else:
            weights = codes.to(tl.float32) - zeros
        if SCALES is not None:
            weights *= _by_group(SCALES, rows, step, outputs, GROUP).to(tl.float32)
    return weights


def operands(card: Card, matrix: Matrix) -> dict[str, Any]:
    """The arguments by which a kernel knows a quantised matrix."""
    encoding = matrix.encoding
    assert encoding is not None
    scales = encoding.scales
    return {
        "CODES": matrix.data,
        "SCALES": scales,
        "ZEROS": encoding.zeros,
        "ROW_SCALES": encoding.row_scales,
        "outputs": matrix.outputs,
        "inputs": matrix.inputs,
        "CODE": encoding.code,
        "GROUP": encoding.group_size,
        "PAIRS": encoding.code == "int4" and scales is not None and card.multiplies_pairs(scales.dtype),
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
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
):
    steps = tl.cdiv(inputs, STEP)
    step, place = tl.program_id(0) % steps, tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(place, count - 1)
    if IDS is not None:
        rows = tl.load(IDS + rows)
    weights = weights_at(CODES, SCALES, ZEROS, rows, step, steps, outputs, CODE, GROUP, PAIRS).to(tl.float32)
    column = step * STEP + tl.arange(0, STEP)[None, :]
    live = (place < count)[:, None] & (column < inputs)
    tl.store(OUT + place.to(tl.int64)[:, None] * inputs + column, weights * tl.load(ROW_SCALES + rows)[:, None], live)


def unpack(card: Card, matrix: Matrix, dtype: torch.dtype, ids: Tensor | None = None) -> Matrix:
    """All rows, or those at `ids`. The columns stay in the order of the codes."""
    count = matrix.outputs if ids is None else len(ids)
    out = matrix.data.new_empty(count, matrix.inputs, dtype=dtype)
    grid = (triton.cdiv(count, UNPACKED_ROWS) * triton.cdiv(matrix.inputs, STEP.value),)
    card.launch(_unpack, grid, ids, out, count, **operands(card, matrix), ROWS=UNPACKED_ROWS)
    return replace(matrix, data=out, outputs=count, encoding=None)
