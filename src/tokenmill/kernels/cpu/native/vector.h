// Vectors of LANES numbers, in the compiler's own types. variants.py defines LANES and names the instruction set.
//
// The compiler may not fuse or reorder arithmetic (-ffp-contract=off): it could choose differently in two
// specialisations of one loop, and a token's result would then depend on the size of its batch.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(USE_AVX512) || defined(USE_AVX2)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

// For functions that must be specialised for their constant arguments, or keep their vectors in registers.
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));  // also masks: all ones or all zeros in each lane
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

enum { CACHE_LINE = 64 };

typedef struct {
    int64_t first, end;
} Range;

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE floats splat(float x) { return x - (floats){0}; }

// 0, 1, 2 and so on.
INLINE ints lane_numbers(void) {
    ints numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, floats v) { memcpy(to, &v, sizeof v); }

// For the end of a row: touches only the first `count` numbers, which may be more than LANES. Other lanes are 0.
INLINE floats load_first(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    float padded[LANES] = {0};
    for (int lane = 0; lane < count; lane++) padded[lane] = from[lane];
    return load(padded);
}

INLINE void store_first(float *to, floats v, int64_t count) {
    if (count >= LANES) {
        store(to, v);
        return;
    }
    float padded[LANES];
    store(padded, v);
    for (int lane = 0; lane < count; lane++) to[lane] = padded[lane];
}

INLINE floats where(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

// Gives b where either is NaN.
INLINE floats larger(floats a, floats b) {
#if defined(USE_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(USE_AVX2)
    return _mm256_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

// a * b + c, rounded once where the processor can.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(USE_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE bool any_lane(ints mask) {
#if defined(USE_AVX512)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(USE_AVX2)
    return _mm256_movemask_ps((__m256)mask) != 0;
#else
    int32_t any = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) any |= mask[lane];
    return any != 0;
#endif
}

INLINE float sum_of_lanes(floats v) {
    float sum = v[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) sum += v[lane];
    return sum;
}

INLINE float largest_lane(floats v) {
    float largest = v[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) largest = v[lane] > largest ? v[lane] : largest;
    return largest;
}

INLINE ints larger_ints(ints a, ints b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
    return a;
}

INLINE int32_t largest_int(ints v) {
    int32_t largest = INT32_MIN;
    for (int lane = 0; lane < LANES; lane++) largest = v[lane] > largest ? v[lane] : largest;
    return largest;
}

INLINE uint32_t sum_of_words(words v) {
    uint32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
}

// Into the second-level cache. The address need not be valid.
INLINE void prefetch(const void *base, intptr_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 2);
}
