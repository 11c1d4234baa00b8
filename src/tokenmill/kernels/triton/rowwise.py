"""The small operations, each of which treats a token's row on its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Norm
from tokenmill.kernels.triton.card import Card, await_inputs, release_next

SPAN = 1024  # elements that one program moves
FP8_MAX = tl.constexpr(448.0)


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
def _mask(LOGITS, MASKS, PLACES, SIZE: tl.constexpr, WORDS: tl.constexpr, SPAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    place = tl.load(PLACES + row).to(tl.int64)
    token = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    words = tl.load(MASKS + place * WORDS + token // 32, (token < SIZE) & (place >= 0), -1)
    tl.store(LOGITS + row * SIZE + token, float("-inf"), (words >> (token % 32)) & 1 == 0)


def mask(card: Card, logits: Tensor, masks: Tensor, places: Tensor) -> None:
    rows, size = logits.shape
    grid = (rows, triton.cdiv(size, SPAN))
    card.launch(_mask, grid, logits, masks, places, SIZE=size, WORDS=masks.shape[1], SPAN=SPAN)


@triton.jit
def tanh(x, EXACT: tl.constexpr):
    """Its error is about 1e-7, or with EXACT that share of the result."""
    y = 2 * tl.sigmoid(2 * x) - 1
    if EXACT:
        square = x * x
        y = tl.where(square < 1 / 16, x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))), y)
    return y


@triton.jit
def _scale(X, factor, SIZE: tl.constexpr, CAP: tl.constexpr, SPAN: tl.constexpr, DEPENDENT: tl.constexpr):
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    at = X + tl.program_id(0).to(tl.int64) * SIZE + column
    x = tl.load(at, column < SIZE).to(tl.float32) * factor
    if CAP is not None:
        x = tanh(x / CAP, True) * CAP
    tl.store(at, x, column < SIZE)


def scale(card: Card, x: Tensor, factor: float, soft_cap: float | None) -> Tensor:
    rows, size = x.shape
    grid = (rows, triton.cdiv(size, SPAN))
    card.launch(_scale, grid, x, float(factor), SIZE=size, CAP=soft_cap, SPAN=SPAN, DEPENDENT=card.has_dependent_launch)
    return x


@triton.jit(do_not_specialize=["first"])
def _multiply(
    X, Y, first, SIZE: tl.constexpr, Y_SIZE: tl.constexpr, RUN: tl.constexpr, STRIDE: tl.constexpr,
    SIGMOID: tl.constexpr, SPAN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    y = tl.load(Y + row * Y_SIZE + first + column // RUN * STRIDE + column % RUN, column < SIZE).to(tl.float32)
    x = tl.load(X + row * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(X + row * SIZE + column, x * (tl.sigmoid(y) if SIGMOID else y), column < SIZE)


def multiply(card: Card, x: Tensor, y: Tensor, first: int, *, run: int, stride: int, sigmoid: bool) -> Tensor:
    """Each `run` columns of x meet as many of y, which begin `stride` apart from column `first` on."""
    card.launch(
        _multiply,
        (len(x), triton.cdiv(x.shape[1], SPAN)),
        *(x, y, first),
        SIZE=x.shape[1],
        Y_SIZE=y.shape[1],
        RUN=run,
        STRIDE=stride,
        SIGMOID=sigmoid,
        SPAN=SPAN,
        DEPENDENT=card.has_dependent_launch,
    )
    return x


@triton.jit
def _normalize(
    X,
    GAIN,
    BIAS,
    OUT,
    SCALES,
    eps,
    factor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    CENTERED: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    release_next(DEPENDENT)
    column = tl.arange(0, PADDED)
    live = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    if GAIN is not None:
        gain = tl.load(GAIN + column, live, 0.0).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(X + at, live, 0.0).to(tl.float32)
    if CENTERED:
        x = tl.where(live, x - tl.sum(x) / SIZE, 0.0)
    if GAIN is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain
    if BIAS is not None:
        x += tl.load(BIAS + column, live, 0.0).to(tl.float32)
    if SCALES is not None:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-20) / FP8_MAX
        tl.store(SCALES + tl.program_id(0), scale)
        x *= 1 / scale
    if factor is not None:
        x = (x + tl.load(OUT + at, live, 0.0).to(tl.float32)) * factor
    tl.store(OUT + at, x, live)


def add_normalized(card: Card, residual: Tensor, x: Tensor, norm: Norm, factor: float) -> Tensor:
    return _launch_normalize(card, x, norm, residual, None, float(factor))


def normalize(card: Card, x: Tensor, norm: Norm) -> Tensor:
    return _launch_normalize(card, x, norm, torch.empty_like(x), None)


def round_to_fp8(card: Card, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """The normalised rows, each scaled to fill FP8's range, and the scales that restore them."""
    scales = x.new_empty(len(x), dtype=torch.float32)
    return _launch_normalize(card, x, norm, torch.empty_like(x, dtype=torch.float8_e4m3fn), scales), scales


def _launch_normalize(
    card: Card, x: Tensor, norm: Norm | None, out: Tensor, scales: Tensor | None, factor: float | None = None
) -> Tensor:
    """With a `factor`, it adds to `out`, and multiplies the sum."""
    size = len(norm.gain) if norm else x.shape[1]
    padded = triton.next_power_of_2(size)
    card.launch(
        _normalize,
        (x.numel() // size,),
        *(x, norm and norm.gain, norm and norm.bias, out, scales, norm.eps if norm else 0.0, factor),
        SIZE=size,
        PADDED=padded,
        CENTERED=norm is not None and norm.centered,
        DEPENDENT=card.has_dependent_launch,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out


@triton.jit
def _log_softmax(LOGITS, OUT, VOCAB: tl.constexpr, SPAN: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * VOCAB, tl.arange(0, SPAN)
    tops, totals = tl.full((SPAN,), -3e38, tl.float32), tl.zeros((SPAN,), tl.float32)
    for start in range(0, VOCAB, SPAN):
        logits = tl.load(LOGITS + row + start + column, start + column < VOCAB, -float("inf"))
        new_tops = tl.maximum(tops, logits)
        tops, totals = new_tops, totals * tl.exp(tops - new_tops) + tl.exp(logits - new_tops)
    top = tl.max(tops)
    log_total = tl.log(tl.sum(totals * tl.exp(tops - top)))
    for start in range(0, VOCAB, SPAN):
        at, live = row + start + column, start + column < VOCAB
        tl.store(OUT + at, tl.load(LOGITS + at, live) - top - log_total, live)


def log_softmax(card: Card, logits: Tensor) -> Tensor:
    """torch's sums a row in an order that depends on the row's address."""
    out = torch.empty_like(logits)
    card.launch(_log_softmax, (len(logits),), logits, out, VOCAB=logits.shape[1], SPAN=8 * SPAN, num_warps=16)
    return out
