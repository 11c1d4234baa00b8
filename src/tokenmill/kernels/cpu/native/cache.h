// The layout of the KV cache.
//
// A *page* is one head's share of PAGE consecutive slots, and the cache is [blocks][kv heads][block size / PAGE] pages.
// A page of keys is [head size][PAGE], and a page of values [PAGE][head size]: in both products of attention, lanes
// then run across the result. The last page is followed by two vectors of slack, since whole vectors are read.
#pragma once

#include "shorts.h"
#include "tile.h"

enum { PAGE = 16, MAX_HEAD_SIZE = 512 };

// As WITH_DTYPE, with the types that only a cache may have.
#define WITH_CACHE_DTYPE(dtype, ...) \
    switch (dtype) { \
        case FLOAT8_E4M3: { const DType DTYPE = FLOAT8_E4M3; __VA_ARGS__; break; } \
        case FLOAT8_E5M2: { const DType DTYPE = FLOAT8_E5M2; __VA_ARGS__; break; } \
        default: WITH_DTYPE(dtype, __VA_ARGS__) \
    }

// In bytes, the same for keys and values. `offset` is any slot of the page, counted from the start of its block.
INLINE int64_t page_offset(const Cache *cache, int64_t block, int64_t kv_head, int64_t offset) {
    const int64_t first_slot = (block * cache->num_kv_heads + kv_head) * cache->block_size + offset / PAGE * PAGE;
    return first_slot * cache->head_size * size_of(cache->dtype);
}

// The head's gates, if there are any, follow it. The token's keys begin where a head after its last would.
INLINE float *query_at(const Projections *qkv, int64_t token, int64_t head, int64_t head_size) {
    return qkv->rows + token * qkv->width + head * (1 + qkv->gated) * head_size;
}

// A vector of bytes from each address. Only where a vector fills a page's width may the two lie apart.
INLINE shorts sign_extended(const char *left, const char *right) {
#if defined(USE_AVX512)
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)left));
    return (shorts)_mm512_cvtepi8_epi16(_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)right), 1));
#elif defined(USE_AVX2)
    (void)right;
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)left));
#else
    (void)right;
    int8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, left, sizeof bytes);
    return (shorts)__builtin_convertvector(bytes, signed_shorts);
#endif
}

// An e5m2 code is the high byte of a float16. An e4m3 code has one bit of exponent less, and moving its bits into a
// float16 gives 1/256 of its value.
INLINE shorts float16_bits(DType dtype, shorts codes) {
    if (dtype == FLOAT8_E5M2) return codes << 8;
    // The spare bit holds a copy of the sign. Adding one step carries into it only from NaN, which alone must set it.
    const shorts moved = codes << 7;
    return moved ^ ((moved + 0x80) & 0x4000);
}

// What `load_from_cache` leaves for its caller to multiply by.
INLINE float cache_unit(DType dtype) { return dtype == FLOAT8_E4M3 ? 256 : 1; }

INLINE Pair load_from_cache(DType dtype, const char *left, const char *right) {
    if (!is_float8(dtype)) return (Pair){load_as(dtype, left), load_as(dtype, right)};
    const union {
        shorts both;
        halves each[2];
    } bits = {float16_bits(dtype, sign_extended(left, right))};
    return (Pair){from_float16(bits.each[0]), from_float16(bits.each[1])};
}

// Two vectors of bfloat16, `apart` bytes from each other, as the dot product takes them: one of each in every lane.
INLINE floats interleaved(const char *first, int64_t apart) {
    halves even, odd;
    memcpy(&even, first, sizeof even), memcpy(&odd, first + apart, sizeof odd);
#if defined(USE_AVX512)
    const ints places = lane_numbers() | (lane_numbers() + 2 * LANES) << 16;
    return (floats)_mm512_permutex2var_epi16(_mm512_castsi256_si512((__m256i)even), (__m512i)places,
                                             _mm512_castsi256_si512((__m256i)odd));
#else
    return (floats)(zero_extended(even) | zero_extended(odd) << 16);
#endif
}
