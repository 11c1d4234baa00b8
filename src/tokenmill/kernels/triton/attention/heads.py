"""Queries and keys on their way in: the per-head norm, the rotation, and the store into the cache.

A head of SIZE channels is held in PADDED, the next power of two. The norm's gain and bias and the rotation are all
linear, so they fold into three vectors that do not depend on the head:

    result = straight * x + crossed * partner(x) + offset,  where x has been centred and scaled by the norm.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention.cache import cache_arguments, cache_offset, store_heads
from tokenmill.kernels.triton.card import Card, await_inputs, release_next


def head_arguments(spec: AttentionSpec, batch: Batch) -> dict[str, Any]:
    query, key = spec.query_norm, spec.key_norm
    return {
        "POSITIONS": batch.positions,
        "SLOTS": batch.slots,
        "ROTARY": spec.rotary,
        "PAIRS": 0 if spec.rotary is None else spec.rotary.shape[1] // 2,
        "QUERY_GAIN": query and query.gain,
        "QUERY_BIAS": query and query.bias,
        "KEY_GAIN": key and key.gain,
        "KEY_BIAS": key and key.bias,
        "eps": query.eps if query else 0.0,
        "NORM": ("layer" if query.centered else "rms") if query else "none",
        "NORMED_VALUES": spec.normed_values,
        "PROJECTIONS": spec.projections,
        "WIDTH": sum(spec.widths),
        "STRIDE": spec.head_size * (1 + spec.gated),  # from one query to the next
    }


@triton.jit
def _load_with_partner(heads, live, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr):
    """Rows at the pointers `heads`, and the same with each rotated channel swapped for its partner."""
    channel = tl.arange(0, PADDED)[None, :]
    x = tl.load(heads + channel, live & (channel < SIZE), 0.0).to(tl.float32)
    partner = x
    if PAIRS > 0:
        upper = tl.load(heads + channel + PAIRS, live & (channel < PAIRS), 0.0)
        lower = tl.load(heads + channel - PAIRS, live & (channel >= PAIRS) & (channel < 2 * PAIRS), 0.0)
        partner = tl.where(channel < PAIRS, upper, lower).to(tl.float32)
    return x, partner


@triton.jit
def head_factors(ROTARY, position, GAIN, BIAS, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr):
    """straight, crossed and offset, each [1, PADDED] and zero beyond SIZE."""
    channel = tl.arange(0, PADDED)[None, :]
    straight = (channel < SIZE).to(tl.float32)
    crossed = tl.zeros((1, PADDED), tl.float32)
    offset = tl.zeros((1, PADDED), tl.float32)
    if PAIRS > 0:
        # The table's row is cosines, then sines: with its partner, that is each channel's cosine and sine.
        row, swapped = _load_with_partner(ROTARY + position.to(tl.int64) * (2 * PAIRS), True, 2 * PAIRS, PADDED, PAIRS)
        straight = tl.where(channel < PAIRS, row, tl.where(channel < 2 * PAIRS, swapped, straight))
        crossed = tl.where(channel < PAIRS, -swapped, row)
    if BIAS is not None:
        bias, partner_bias = _load_with_partner(BIAS, True, SIZE, PADDED, PAIRS)
        offset = straight * bias + crossed * partner_bias
    if GAIN is not None:
        gain, partner_gain = _load_with_partner(GAIN, True, SIZE, PADDED, PAIRS)
        straight *= gain
        crossed *= partner_gain
    return straight, crossed, offset


@triton.jit
def prepared_heads(
    heads, live, straight, crossed, offset, eps,
    SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    """The heads at the [rows, 1] pointers `heads`, normalised and rotated."""
    x, partner = _load_with_partner(heads, live, SIZE, PADDED, PAIRS)
    if NORM == "layer":
        mean = tl.sum(x, 1)[:, None] / SIZE
        x = tl.where(tl.arange(0, PADDED)[None, :] < SIZE, x - mean, 0.0)
        partner -= mean
    y = x * straight + partner * crossed
    if NORM != "none":
        y = y * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None] + offset
    return y.to(heads.dtype.element_ty)


@triton.jit
def prepared_pairs(
    keys, live, straight, crossed, offset, eps, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PAIRS: tl.constexpr, NORM: tl.constexpr, NORMED_VALUES: tl.constexpr, PROJECTIONS: tl.constexpr,
):  # fmt: skip
    """The keys at the [rows, 1] pointers `keys`, and their values, as they are to be stored."""
    channel = tl.arange(0, PADDED)[None, :]
    value = tl.load(keys + (KV_HEADS * SIZE if PROJECTIONS == "qkv" else 0) + channel, live & (channel < SIZE), 0.0)
    key = prepared_heads(keys, live, straight, crossed, offset, eps, SIZE, PADDED, PAIRS, NORM)
    if NORMED_VALUES:
        wide = value.to(tl.float32)
        value = (wide * tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + eps)[:, None]).to(value.dtype)
    # A mask can hide a NaN key from earlier tokens, whose blocks other requests may share, but not a NaN value.
    is_finite = tl.abs(value) < float("inf")
    return tl.where(is_finite, key, float("nan")), tl.where(is_finite, value, 0.0)


@triton.jit
def _prepare_heads(
    QKV, QUERIES, KEYS, VALUES, FIRST_TOKEN, POSITIONS, SLOTS, ROTARY, QUERY_GAIN, QUERY_BIAS, KEY_GAIN, KEY_BIAS,
    eps, key_scale, value_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    MANTISSA: tl.constexpr, PAIRS: tl.constexpr, NORM: tl.constexpr, NORMED_VALUES: tl.constexpr,
    PROJECTIONS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One token, ROWS heads at a time."""
    release_next(DEPENDENT)
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(SLOTS + token)
    if (slot < 0) | (token < (0 if FIRST_TOKEN is None else tl.load(FIRST_TOKEN))):
        return
    HEADS: tl.constexpr = KV_HEADS * GROUP
    QKV += token * WIDTH
    position = tl.load(POSITIONS + token)
    channel = tl.arange(0, PADDED)[None, :]

    straight, crossed, offset = head_factors(ROTARY, position, QUERY_GAIN, QUERY_BIAS, SIZE, PADDED, PAIRS)
    for first in range(0, HEADS, ROWS):
        head = first + tl.arange(0, ROWS)[:, None]
        live = head < HEADS
        query = prepared_heads(QKV + head * STRIDE, live, straight, crossed, offset, eps, SIZE, PADDED, PAIRS, NORM)
        tl.store(QUERIES + (token * HEADS + head) * SIZE + channel, query, live & (channel < SIZE))

    straight, crossed, offset = head_factors(ROTARY, position, KEY_GAIN, KEY_BIAS, SIZE, PADDED, PAIRS)
    for first in range(0, 0 if PROJECTIONS == "q" else KV_HEADS, ROWS):
        head = first + tl.arange(0, ROWS)[:, None]
        live = head < KV_HEADS
        key, value = prepared_pairs(
            QKV + HEADS * STRIDE + head * SIZE, live, straight, crossed, offset, eps,
            KV_HEADS, SIZE, PADDED, PAIRS, NORM, NORMED_VALUES, PROJECTIONS,
        )  # fmt: skip
        at = cache_offset(slot // BLOCK, head, slot % BLOCK, KV_HEADS, BLOCK, SIZE) + channel
        store_heads(KEYS + at, key, live & (channel < SIZE), key_scale, MANTISSA)
        store_heads(VALUES + at, value, live & (channel < SIZE), value_scale, MANTISSA)


def prepare_heads(
    card: Card,
    qkv: Tensor,
    queries: Tensor,
    spec: AttentionSpec,
    cache: KVCache,
    batch: Batch,
    *,
    first_token: Tensor | None,
) -> None:
    """Queries go to `queries`, and keys and values to the cache."""
    card.launch(
        _prepare_heads,
        (len(qkv),),
        QKV=qkv,
        QUERIES=queries,
        FIRST_TOKEN=first_token,
        ROWS=8,
        DEPENDENT=card.has_dependent_launch,
        num_warps=2 if spec.head_size <= 256 else 4,
        **cache_arguments(card, spec, cache),
        **head_arguments(spec, batch),
    )
