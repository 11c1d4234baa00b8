"""Reads and writes a cache of [blocks, KV_HEADS, BLOCK, SIZE].

MANTISSA is 0 for a cache of the model's own dtype, and otherwise that of its FP8 kind: 3 or 2. A card with no FP8
instructions gets the cache as bytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from tokenmill.kernels.operands import AttentionSpec, KVCache
from tokenmill.kernels.triton.card import Card

PREFETCHED = tl.constexpr(64)  # keys; more would only delay the kernel that is still running


def mantissa_of(cache: KVCache) -> int:
    return {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}.get(cache.keys.dtype, 0)


def scales_of(spec: AttentionSpec, cache: KVCache) -> tuple[float, float]:
    return (spec.key_scale, spec.value_scale) if cache.is_fp8 else (1.0, 1.0)


def padded_size(spec: AttentionSpec) -> int:
    return max(16, triton.next_power_of_2(spec.head_size))


def cache_arguments(card: Card, spec: AttentionSpec, cache: KVCache) -> dict[str, Any]:
    as_bytes = cache.is_fp8 and card.capability < 89
    key_scale, value_scale = scales_of(spec, cache)
    return {
        "KEYS": cache.keys.view(torch.uint8) if as_bytes else cache.keys,
        "VALUES": cache.values.view(torch.uint8) if as_bytes else cache.values,
        "key_scale": key_scale,
        "value_scale": value_scale,
        "KV_HEADS": spec.num_kv_heads,
        "GROUP": spec.group,
        "SIZE": spec.head_size,
        "PADDED": padded_size(spec),
        "BLOCK": cache.block_size,
        "MANTISSA": mantissa_of(cache),
    }


@triton.jit
def cache_offset(block, kv_head, offset, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Where a head's key or value begins."""
    return ((block.to(tl.int64) * KV_HEADS + kv_head) * BLOCK + offset) * SIZE


@triton.jit
def store_heads(at, heads, live, scale, MANTISSA: tl.constexpr):
    """Returns the heads as the cache now holds them, in float32."""
    if MANTISSA == 0:
        stored = heads.to(at.dtype.element_ty)
        tl.store(at, stored, live)
    else:
        stored = heads.to(tl.float32) / scale
        size = tl.minimum(tl.abs(stored), 448.0 if MANTISSA == 3 else 57344.0)
        # Adding a power of two whose last bit is worth one step of FP8 rounds to nearest.
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - (6 if MANTISSA == 3 else 14))
        large = ((exponent + (23 - MANTISSA)) << 23).to(tl.float32, bitcast=True)
        size = (size + large) - large
        half = (size * (2.0**-8 if MANTISSA == 3 else 1.0)).to(tl.float16).to(tl.int16, bitcast=True)
        codes = tl.where(stored == stored, half >> (10 - MANTISSA), 0x7F) | tl.where(stored < 0, 0x80, 0)
        tl.store(at.to(tl.pointer_type(tl.uint8)), codes.to(tl.uint8), live)
        stored = tl.where(stored < 0, -size, tl.where(stored == stored, size, stored))
    return stored.to(tl.float32)


@triton.jit
def to_meet_cache(queries, MANTISSA: tl.constexpr):
    """FP8 widens to float16 in one instruction, and to bfloat16 in several."""
    if MANTISSA != 0 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float32).to(tl.float16)
    return queries


@triton.jit
def widened(codes, MANTISSA: tl.constexpr):
    if MANTISSA == 0:
        numbers = codes
    elif codes.dtype != tl.uint8:
        numbers = codes.to(tl.float16)
    elif MANTISSA == 2:
        numbers = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        bits = codes.to(tl.uint16)
        bits = tl.where(bits & 0x7F == 0x7F, 0x7FFF, (bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
        numbers = bits.to(tl.float16, bitcast=True) * 256
    return numbers


@triton.jit
def load_tile(
    KEYS, VALUES, blocks, kv_head, tile_start, first, end,
    KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, MANTISSA: tl.constexpr,
    TILE: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Keys and values, [TILE, PADDED]. With MASKED they are zero outside first..end.

    Masking the scores would not do: an unused slot may hold NaN, and zero times NaN is NaN.
    """
    position = tile_start + tl.arange(0, TILE)
    channel = tl.arange(0, PADDED)[None, :]
    wanted = (position >= first) & (position < end)
    if BLOCK % TILE == 0:  # the whole tile lies in one block
        block = tl.load(blocks + tile_start // BLOCK, tile_start < end, 0)
        offset = tile_start % BLOCK + tl.arange(0, TILE)
    else:
        block = tl.load(blocks + position // BLOCK, position < end, 0)
        offset = position % BLOCK
    at = cache_offset(block, kv_head, offset, KV_HEADS, BLOCK, SIZE)[:, None] + channel
    live = channel < SIZE
    if MASKED:
        live = live & wanted[:, None]
    return widened(tl.load(KEYS + at, live, 0.0), MANTISSA), widened(tl.load(VALUES + at, live, 0.0), MANTISSA)


@triton.jit
def prefetch(
    KEYS, VALUES, blocks, kv_head, start, end,
    KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Starts bringing the first of the keys and values start..end into L2."""
    LINE: tl.constexpr = min(1024 // KEYS.dtype.element_ty.primitive_bitwidth, PADDED)
    if start < end:
        line = tl.arange(0, PREFETCHED * PADDED // LINE) * LINE
        position = tl.minimum(start + line // PADDED, end - 1)
        at = cache_offset(tl.load(blocks + position // BLOCK), kv_head, position % BLOCK, KV_HEADS, BLOCK, SIZE)
        at += tl.minimum(line % PADDED, SIZE - 1)
        BOTH: tl.constexpr = "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; // $0"
        tl.inline_asm_elementwise(BOTH, "=r,l,l", [KEYS + at, VALUES + at], tl.int32, False, 1)
