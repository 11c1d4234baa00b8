"""The small operations, each of which treats a token's row on its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.operands import Norm
from tokenmill.kernels.triton.card import Card, await_inputs, release_next

SPAN = 1024  # elements that one program moves


@triton.jit(do_not_specialize=["count"])
def _fill_pending(TOKEN_IDS, DRAWN, count, SPAN: tl.constexpr):
    at = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    token_ids = tl.load(TOKEN_IDS + at, at < count, 0)
    pending = token_ids < 0
    tl.store(TOKEN_IDS + at, tl.maximum(tl.load(DRAWN + (-1 - token_ids), pending, 0), 0), pending)


def fill_pending(card: Card, token_ids: Tensor, drawn: Tensor) -> None:
    card.launch(_fill_pending, (triton.cdiv(len(token_ids), SPAN),), token_ids, drawn, len(token_ids), SPAN=SPAN)


@triton.jit
def _take_rows(X, ROWS, OUT, SIZE: tl.constexpr, SPAN: tl.constexpr, DEPENDENT: tl.constexpr):
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = tl.load(X + tl.load(ROWS + row).to(tl.int64) * SIZE + column, column < SIZE)
    tl.store(OUT + row * SIZE + column, values, column < SIZE)


def take_rows(card: Card, x: Tensor, rows: Tensor, out: Tensor) -> None:
    grid = (len(rows), triton.cdiv(x.shape[1], SPAN))
    card.launch(_take_rows, grid, x, rows, out, SIZE=x.shape[1], SPAN=SPAN, DEPENDENT=card.has_dependent_launch)


@triton.jit
def _normalize(
    X, GAIN, BIAS, OUT, eps, SIZE: tl.constexpr, PADDED: tl.constexpr, CENTERED: tl.constexpr, DEPENDENT: tl.constexpr
):
    release_next(DEPENDENT)
    column = tl.arange(0, PADDED)
    live = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    gain = tl.load(GAIN + column, live).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(X + at, live, 0.0).to(tl.float32)
    if CENTERED:
        x = tl.where(live, x - tl.sum(x) / SIZE, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain
    if BIAS is not None:
        y += tl.load(BIAS + column, live).to(tl.float32)
    tl.store(OUT + at, y, live)


def normalize(card: Card, x: Tensor, norm: Norm) -> Tensor:
    out, padded = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    card.launch(
        _normalize,
        (len(x),),
        *(x, norm.gain, norm.bias, out, norm.eps),
        SIZE=x.shape[1],
        PADDED=padded,
        CENTERED=norm.centered,
        DEPENDENT=card.has_dependent_launch,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out


@triton.jit
def _activate(
    X, OUT, SIZE: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, SPAN: tl.constexpr, DEPENDENT: tl.constexpr
):
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inputs = X + row * SIZE * (2 if GATED else 1) + column
    x = tl.load(inputs, column < SIZE, 0.0).to(tl.float32)
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(x < 0, 0.0, x)  # keeps a NaN
    if GATED:
        y *= tl.load(inputs + SIZE, column < SIZE, 0.0).to(tl.float32)
    tl.store(OUT + row * SIZE + column, y, column < SIZE)


def activate(card: Card, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    size = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty(len(x), size)
    card.launch(
        _activate,
        (len(x), triton.cdiv(size, SPAN)),
        *(x, out),
        SIZE=size,
        KIND=activation,
        GATED=gated,
        SPAN=SPAN,
        DEPENDENT=card.has_dependent_launch,
    )
    return out
