"""What follows a matmul: the bias, the activation, the gate and the residual."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.config.model import CLAMP, ExpertActivation
from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card, await_inputs, release_next

SPAN = 1024  # columns that one program finishes
_CLAMP = tl.constexpr(CLAMP)


class Ending(NamedTuple):
    activation: ExpertActivation | None = None
    residual: Tensor | None = None
    wide: bool = False  # the result is float32

    def output(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.residual is not None:
            return self.residual
        return x.new_empty(len(x), matrix.outputs // (1 + matrix.gated), dtype=torch.float32 if self.wide else x.dtype)

    def constants(self, matrix: Matrix) -> dict[str, Any]:
        return {"KIND": self.activation or "identity", "GATED": matrix.gated, "RESIDUAL": self.residual is not None}


@triton.jit
def store_ended(
    OUT, live, y, values, BIAS, column, columns, KIND: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr
):
    """`y` and `values` are float32, shaped like the pointers OUT. `column` broadcasts to that, and may pass the end."""
    if BIAS is not None:
        y += tl.load(BIAS + column, column < columns, 0.0).to(tl.float32)
        if GATED:
            values += tl.load(BIAS + columns + column, column < columns, 0.0).to(tl.float32)
    if KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "gelu":
        y *= 0.5 * (1 + tl.erf(y * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif KIND == "relu":
        y = tl.where(y < 0, 0.0, y)  # keeps a NaN
    elif KIND == "clamped_swiglu":
        y = tl.where(y > _CLAMP, _CLAMP, y)
        y *= tl.sigmoid(1.702 * y)
        values = tl.where(values > _CLAMP, _CLAMP, tl.where(values < -_CLAMP, -_CLAMP, values)) + 1
    else:
        tl.static_assert(KIND == "identity")
    if GATED:
        y *= values
    if RESIDUAL:
        y += tl.load(OUT, live, 0.0).to(tl.float32)
    tl.store(OUT, y, live)


@triton.jit
def _end(
    PARTS,
    BIAS,
    OUT,
    COLUMNS: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SPAN: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    live = column < COLUMNS
    y, values = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.float32)
    for part in tl.static_range(NUM_PARTS):
        sums = PARTS + (token * NUM_PARTS + part) * COLUMNS * (2 if GATED else 1) + column
        y += tl.load(sums, live, 0.0).to(tl.float32)
        if GATED:
            values += tl.load(sums + COLUMNS, live, 0.0).to(tl.float32)
    store_ended(OUT + token * COLUMNS + column, live, y, values, BIAS, column, COLUMNS, KIND, GATED, RESIDUAL)


def end(card: Card, parts: Tensor, matrix: Matrix, ending: Ending, out: Tensor) -> Tensor:
    """From the product of a matrix, as [tokens, parts to be summed, outputs]."""
    card.launch(
        _end,
        (len(out), triton.cdiv(out.shape[1], SPAN)),
        *(parts, matrix.bias, out),
        COLUMNS=out.shape[1],
        NUM_PARTS=parts.shape[1],
        **ending.constants(matrix),
        SPAN=SPAN,
        DEPENDENT=card.has_dependent_launch,
    )
    return out
