// Vectors of 16-bit integers, two for each lane of floats, and their exact products.
#pragma once

#include "dtype.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));

// Each lane must be an int16.
INLINE halves narrowed(words v) {
#if defined(USE_AVX2)
    return (halves)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
#else
    return __builtin_convertvector(v, halves);
#endif
}

// Where `add_pair_products` takes a lane's first and second weight from.
INLINE int place_in_shorts(int lane, int which) {
#if defined(USE_NEON)
    return which * LANES + lane;
#else
    return 2 * lane + which;
#endif
}

// sums + x[0] * first weight + x[1] * second weight, modulo 2^32. The weights are below 2^15.
INLINE words add_pair_products(words sums, const int16_t *x, shorts weights) {
    int32_t both;
    memcpy(&both, x, sizeof both);
    const ints spread = both + (ints){0};
#if defined(USE_VNNI)
    return (words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)spread);
#elif defined(USE_AVX512)
    return sums + (words)_mm512_madd_epi16((__m512i)weights, (__m512i)spread);
#elif defined(USE_AVX2)
    return sums + (words)_mm256_madd_epi16((__m256i)weights, (__m256i)spread);
#elif defined(USE_NEON)
    const int16x4_t pair = vget_low_s16((int16x8_t)spread);
    const int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vget_low_s16((int16x8_t)weights), pair, 0);
    return (words)vmlal_high_lane_s16(first, (int16x8_t)weights, pair, 1);
#elif defined(__SSE2__)
    return sums + (words)_mm_madd_epi16((__m128i)weights, (__m128i)spread);
#else
    (void)spread;
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        sums[lane] += x[0] * weights[2 * lane] + x[1] * weights[2 * lane + 1];
    return sums;
#endif
}

// table[i] for each i, which is below 16. table[0] must be 0, since the instructions look up bytes.
INLINE shorts looked_up(const uint8_t table[16], shorts indices) {
#if defined(USE_AVX512)
    return (shorts)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
#elif defined(USE_AVX2)
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (shorts)_mm256_shuffle_epi8(twice, (__m256i)indices);
#elif defined(USE_NEON)
    return (shorts)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
    UNROLLED for (int i = 0; i < 2 * LANES; i++) indices[i] = table[indices[i]];
    return indices;
#endif
}
