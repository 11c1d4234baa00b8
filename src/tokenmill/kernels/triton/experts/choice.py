"""From the router's scores to pairs, and from the pairs' results back to tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Experts
from tokenmill.kernels.triton.card import Card, await_inputs, release_next

SPAN = 512  # columns that one program sums
TAKEN = tl.constexpr(-(2**31))  # below every score's key


class Choice(NamedTuple):
    experts: Tensor  # int32 [tokens, num_chosen]; -1 for a padding token, whose experts' weights need not be read
    weights: Tensor  # float32, of the same shape


@triton.jit
def _choose(
    SCORES, SCALES, SLOTS, EXPERTS, WEIGHTS,
    COUNT: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISED: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    token, expert = tl.program_id(0), tl.arange(0, PADDED)
    is_padding = tl.load(SLOTS + token) < 0
    await_inputs(DEPENDENT)
    scores = tl.load(SCORES + token * COUNT + expert, expert < COUNT, -float("inf"))
    # Integers in the scores' order: a warp finds their maximum in one instruction, and NaN is a number like any other.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(expert < COUNT, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), TAKEN + 1), TAKEN)
    places = tl.full((PADDED,), -1, tl.int32)
    for place in tl.static_range(CHOSEN):
        is_best = expert == tl.min(tl.where(keys == tl.max(keys), expert, PADDED))
        keys, places = tl.where(is_best, TAKEN, keys), tl.where(is_best, place, places)
    weights = tl.exp(scores - tl.max(scores))
    weights /= tl.sum(tl.where(places >= 0, weights, 0.0) if RENORMALISED else weights)
    if SCALES is not None:
        weights *= tl.load(SCALES + expert, expert < COUNT)
    tl.store(EXPERTS + token * CHOSEN + places, tl.where(is_padding, -1, expert), places >= 0)
    tl.store(WEIGHTS + token * CHOSEN + places, weights, places >= 0)


def choose(card: Card, scores: Tensor, experts: Experts, slots: Tensor) -> Choice:
    shape = (len(scores), experts.num_chosen)
    choice = Choice(scores.new_empty(shape, dtype=torch.int32), scores.new_empty(shape))
    card.launch(
        _choose,
        (len(scores),),
        *(scores, experts.scales, slots, *choice),
        COUNT=experts.count,
        PADDED=max(triton.next_power_of_2(experts.count), 32),
        CHOSEN=experts.num_chosen,
        RENORMALISED=experts.renormalised,
        DEPENDENT=card.has_dependent_launch,
        num_warps=1,
    )
    return choice


@triton.jit
def _combine(
    RESULTS, WEIGHTS, OUT,
    SIZE: tl.constexpr, CHOSEN: tl.constexpr, RESIDUAL: tl.constexpr, SPAN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros((SPAN,), tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        total += tl.load(WEIGHTS + pair) * tl.load(RESULTS + pair * SIZE + column, column < SIZE).to(tl.float32)
    if RESIDUAL:
        total += tl.load(OUT + token * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(OUT + token * SIZE + column, total, column < SIZE)


def combine(card: Card, results: Tensor, choice: Choice, residual: Tensor | None) -> Tensor:
    """Each token's weighted sum of its pairs' results, in their order."""
    (tokens, num_chosen), size = choice.weights.shape, results.shape[1]
    out = results.new_empty(tokens, size) if residual is None else residual
    card.launch(
        _combine,
        (tokens, triton.cdiv(size, SPAN)),
        *(results, choice.weights, out),
        SIZE=size,
        CHOSEN=num_chosen,
        RESIDUAL=residual is not None,
        SPAN=SPAN,
        DEPENDENT=card.has_dependent_launch,
        num_warps=2,
    )
    return out
