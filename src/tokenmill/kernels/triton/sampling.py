"""The draw of `reference.sampling`, without its sort.

A first kernel, spread over the card, sums up each *group* of GROUP logits. For a row with no filter that settles
the draw. With top_p alone it nearly always does, which a second kernel, also spread out, shows by weighing the tokens
that are likelier than the winner. Otherwise every filter is a floor under the logits, and the last kernel finds it by
revisiting only the groups whose highest logit reaches it. Logits are compared as *keys*: integers in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import Draws
from tokenmill.kernels.triton.card import Card, await_inputs, release_next
from tokenmill.plan import NO_TOKEN

GROUP = tl.constexpr(128)
SUMMED_AT_ONCE = 16  # groups
WEIGHED_AT_ONCE = tl.constexpr(64)
REVISITED_AT_ONCE = tl.constexpr(32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise_keys(SEED_LOW, SEED_HIGH, POSITION, row):
    inner = _mix(tl.load(SEED_LOW + row).to(tl.uint32) + _mix(tl.load(POSITION + row).to(tl.uint32)))
    return inner, _mix(tl.load(SEED_HIGH + row).to(tl.uint32) ^ inner)


@triton.jit
def _gumbel(token, inner_key, outer_key):
    bits = _mix(_mix(token.to(tl.uint32) ^ inner_key) + outer_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))  # of -log(1 - u), where 1 - u rounds
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _key(logit):
    bits = logit.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _sum_up(
    LOGITS, TOPS, MASSES, SCORES, WINNERS, TEMPERATURE, SEED_LOW, SEED_HIGH, POSITION,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, AT_ONCE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """For each group: its top logit and, relative to that, its softmax mass and its best noisy score."""
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    row = tl.program_id(1).to(tl.int64)
    group = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logits = tl.load(LOGITS + row * VOCAB + token, token < VOCAB, -float("inf"))
    logits = tl.where(logits == logits, logits, float("inf"))  # either fails the row, and max would drop a NaN
    top = tl.max(logits, 1)
    at = row * GROUPS + group
    tl.store(TOPS + at, top)
    temperature = tl.load(TEMPERATURE + row)
    if temperature > 0:
        scaled = (logits - tl.where(top > -float("inf"), top, 0.0)[:, None]) / temperature
        inner_key, outer_key = _noise_keys(SEED_LOW, SEED_HIGH, POSITION, row)
        scores = scaled + _gumbel(token, inner_key, outer_key)
        best = tl.max(scores, 1)
        tl.store(MASSES + at, tl.sum(tl.exp(scaled), 1))
        tl.store(SCORES + at, best)
        tl.store(WINNERS + at, tl.min(tl.where(scores == best[:, None], token, VOCAB), 1))
    else:
        tl.store(WINNERS + at, tl.min(tl.where(logits == top[:, None], token, VOCAB), 1))


@triton.jit
def _summary(TOPS, WINNERS, row, GROUPS: tl.constexpr, PADDED: tl.constexpr):
    live = tl.arange(0, PADDED) < GROUPS
    at = row * GROUPS + tl.arange(0, PADDED)
    return at, live, tl.load(TOPS + at, live, -float("inf")), tl.load(WINNERS + at, live, 0)


@triton.jit
def _first_best(scores, tokens, VOCAB: tl.constexpr):
    return tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB))


@triton.jit
def _weigh_rivals(
    LOGITS, TOPS, SCORES, WINNERS, RIVALS, TEMPERATURE, TOP_P, MIN_P, TOP_K,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, PADDED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """For some groups of a row: the mass of their tokens that are likelier than the winner of the whole row."""
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    row = tl.program_id(1).to(tl.int64)
    temperature = tl.load(TEMPERATURE + row)
    if (temperature == 0) | (tl.load(TOP_P + row) >= 1) | (tl.load(MIN_P + row) > 0) | (tl.load(TOP_K + row) > 0):
        return
    at, live, tops, winners = _summary(TOPS, WINNERS, row, GROUPS, PADDED)
    top = tl.max(tops)
    winner = _first_best((tops - top) / temperature + tl.load(SCORES + at, live, 0.0), winners, VOCAB)
    floor = tl.load(LOGITS + row * VOCAB + winner, winner < VOCAB, float("inf"))
    group = tl.program_id(0) * WEIGHED_AT_ONCE + tl.arange(0, WEIGHED_AT_ONCE)[:, None]
    token = group * GROUP + tl.arange(0, GROUP)[None, :]
    reaches = tl.load(TOPS + row * GROUPS + group, group < GROUPS, -float("inf")) > floor
    logits = tl.load(LOGITS + row * VOCAB + token, reaches & (token < VOCAB), -float("inf"))
    mass = tl.sum(tl.where(logits > floor, tl.exp((logits - top) / temperature), 0.0))
    tl.store(RIVALS + row * GROUPS + tl.program_id(0), mass)


@triton.jit
def _list_groups(LIST, wanted):
    """Lists the wanted groups, and counts them."""
    tl.debug_barrier()
    tl.store(LIST + tl.cumsum(wanted.to(tl.int32)) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(wanted.to(tl.int32))


@triton.jit
def _listed_logits(LOGITS, LIST, start, listed, floor, VOCAB: tl.constexpr):
    """Some listed groups' token ids and logits, with -inf for those under the floor."""
    index = start + tl.arange(0, REVISITED_AT_ONCE)[:, None]
    token = tl.load(LIST + index, index < listed, 0) * GROUP + tl.arange(0, GROUP)[None, :]
    logits = tl.load(LOGITS + token, (index < listed) & (token < VOCAB), -float("inf"))
    return token, tl.where(_key(logits) >= floor, logits, -float("inf"))


@triton.jit
def _measure(LOGITS, LIST, listed, floor, top, temperature, VOCAB: tl.constexpr):
    """How many tokens reach the floor, and their mass relative to the top logit's."""
    count = tl.zeros((REVISITED_AT_ONCE, GROUP), tl.int32)
    mass = tl.zeros((REVISITED_AT_ONCE, GROUP), tl.float32)
    for start in range(0, listed, REVISITED_AT_ONCE):
        _, logits = _listed_logits(LOGITS, LIST, start, listed, floor, VOCAB)
        count += (logits > -float("inf")).to(tl.int32)
        mass += tl.exp((logits - top) / temperature)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _best_above(
    LOGITS, LIST, top_keys, group_scores, winners, floor, top, temperature, inner_key, outer_key, VOCAB: tl.constexpr
):
    # A group's winner that reaches the floor beats every token of a group with a lower score.
    reaches = top_keys >= floor
    stands = _key(tl.load(LOGITS + winners, reaches, -float("inf"))) >= floor
    listed = _list_groups(LIST, reaches & (group_scores >= tl.max(tl.where(stands, group_scores, -float("inf")))))
    best = tl.full((REVISITED_AT_ONCE, GROUP), -float("inf"), tl.float32)
    winner = tl.zeros((REVISITED_AT_ONCE, GROUP), tl.int32)
    for start in range(0, listed, REVISITED_AT_ONCE):
        token, logits = _listed_logits(LOGITS, LIST, start, listed, floor, VOCAB)
        scores = (logits - top) / temperature + _gumbel(token, inner_key, outer_key)
        winner = tl.where(scores > best, token, winner)
        best = tl.maximum(best, scores)
    return _first_best(best, winner, VOCAB)


@triton.jit
def _likelier_mass(LOGITS, LIST, top_keys, token, top, temperature, VOCAB: tl.constexpr):
    above = _key(tl.load(LOGITS + token)) + 1
    _, mass = _measure(LOGITS, LIST, _list_groups(LIST, top_keys >= above), above, top, temperature, VOCAB)
    return mass


@triton.jit
def _top_k_floor(LOGITS, LIST, top_keys, floor, top, top_k, VOCAB: tl.constexpr):
    """Raises the floor by bisection until top_k tokens reach it, or more only through a tie."""
    # First on the groups' tops, which are in registers: where top_k groups reach a floor, so do top_k tokens.
    low, high = floor.to(tl.int64), _key(top).to(tl.int64) + 1
    count = tl.sum((top_keys >= floor).to(tl.int32))
    while (count > top_k) & (high - low > 1):
        middle = (low + high) >> 1
        reached = tl.sum((top_keys >= middle.to(tl.int32)).to(tl.int32))
        low, high, count = _narrowed(low, high, count, middle, reached, top_k)
    listed = _list_groups(LIST, top_keys >= low.to(tl.int32))
    high = _key(top).to(tl.int64) + 1
    count, _ = _measure(LOGITS, LIST, listed, low.to(tl.int32), top, 1.0, VOCAB)
    while (count > top_k) & (high - low > 1):
        middle = (low + high) >> 1
        reached, _ = _measure(LOGITS, LIST, listed, middle.to(tl.int32), top, 1.0, VOCAB)
        low, high, count = _narrowed(low, high, count, middle, reached, top_k)
    return low.to(tl.int32)


@triton.jit
def _narrowed(low, high, count, middle, reached, top_k):
    enough = reached >= top_k
    return tl.where(enough, middle, low), tl.where(enough, high, middle), tl.where(enough, reached, count)


@triton.jit
def _draw(
    LOGITS, TOPS, SCORES, WINNERS, RIVALS, TEMPERATURE, TOP_P, MIN_P, TOP_K, SEED_LOW, SEED_HIGH, POSITION,
    MASSES, LIST, OUT,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, PADDED: tl.constexpr, NO_TOKEN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    await_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    LOGITS += row * VOCAB
    LIST += row * GROUPS
    at, live, tops, winners = _summary(TOPS, WINNERS, row, GROUPS, PADDED)
    temperature = tl.load(TEMPERATURE + row)
    top = tl.max(tops)
    token = _first_best(tops, winners, VOCAB)
    if tl.abs(top) == float("inf"):
        token = NO_TOKEN
    elif temperature > 0:
        top_p, min_p, top_k = tl.load(TOP_P + row), tl.load(MIN_P + row), tl.load(TOP_K + row)
        inner_key, outer_key = _noise_keys(SEED_LOW, SEED_HIGH, POSITION, row)
        top_keys, below_top = _key(tops), (tops - top) / temperature
        scores = below_top + tl.load(SCORES + at, live, 0.0)
        total, likelier = 0.0, 0.0
        if (min_p > 0) | (top_k > 0):
            floor = _key(tl.maximum(top + temperature * tl.log(min_p), -3.4028234663852886e38))
            if top_k > 0:
                floor = _top_k_floor(LOGITS, LIST, top_keys, floor, top, top_k, VOCAB)
            token = _best_above(
                LOGITS, LIST, top_keys, scores, winners, floor, top, temperature, inner_key, outer_key, VOCAB
            )
            if top_p < 1:
                _, total = _measure(LOGITS, LIST, _list_groups(LIST, top_keys >= floor), floor, top, temperature, VOCAB)
                likelier = _likelier_mass(LOGITS, LIST, top_keys, token, top, temperature, VOCAB)
        else:
            token = _first_best(scores, winners, VOCAB)
            total = tl.sum(tl.exp(below_top) * tl.load(MASSES + at, live, 0.0))
            if top_p < 1:
                likelier = tl.sum(tl.load(RIVALS + at, tl.arange(0, PADDED) * WEIGHED_AT_ONCE < GROUPS, 0.0))

        # The best of a set is the best of every subset that holds it. So the nucleus is never worked out: if the
        # winner lies outside it, so does everything no likelier, and the rest compete again with the same noise.
        while (likelier > 0) & (likelier >= top_p * total):
            above = _key(tl.load(LOGITS + token)) + 1
            token = _best_above(
                LOGITS, LIST, top_keys, scores, winners, above, top, temperature, inner_key, outer_key, VOCAB
            )
            likelier = _likelier_mass(LOGITS, LIST, top_keys, token, top, temperature, VOCAB)
    tl.store(OUT + row, token)


def sample(card: Card, logits: Tensor, draws: Draws, out: Tensor) -> None:
    rows, vocab_size = logits.shape
    programs = triton.cdiv(vocab_size, GROUP.value * SUMMED_AT_ONCE)
    groups = programs * SUMMED_AT_ONCE
    tops, masses, scores, rivals = logits.new_empty(4, rows, groups)
    winners, listed = logits.new_empty(2, rows, groups, dtype=torch.int32)
    noise = (draws.seed_low, draws.seed_high, draws.position)
    shape = {"VOCAB": vocab_size, "GROUPS": groups, "DEPENDENT": card.has_dependent_launch}
    summary = (logits, tops, masses, scores, winners, draws.temperature)
    card.launch(_sum_up, (programs, rows), *summary, *noise, AT_ONCE=SUMMED_AT_ONCE, **shape)
    filtered = (logits, tops, scores, winners, rivals, draws.temperature, draws.top_p, draws.min_p, draws.top_k)
    shape |= {"PADDED": triton.next_power_of_2(groups), "num_warps": 8, "num_stages": 1}
    card.launch(_weigh_rivals, (triton.cdiv(groups, WEIGHED_AT_ONCE.value), rows), *filtered, **shape)
    card.launch(_draw, (rows,), *filtered, *noise, masses, listed, out, NO_TOKEN=NO_TOKEN, **shape)
