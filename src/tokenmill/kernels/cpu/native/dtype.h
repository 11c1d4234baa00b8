// Between float32, in which all sums are kept, and the types in which matrices and the cache are stored.
#pragma once

#include "operations.h"
#include "vector.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t quarters __attribute__((vector_size(LANES)));

INLINE bool is_float8(DType dtype) { return dtype == FLOAT8_E4M3 || dtype == FLOAT8_E5M2; }
INLINE int64_t size_of(DType dtype) { return dtype == FLOAT32 ? 4 : is_float8(dtype) ? 1 : 2; }

// Whether the processor multiplies this type two inputs at a time, with no conversion.
INLINE bool has_dot_product(DType dtype) {
#if defined(USE_BF16_DOT)
    return dtype == BFLOAT16;
#else
    (void)dtype;
    return false;
#endif
}

// The type in which a tile takes the numbers that it multiplies by a matrix or a cache of this type.
INLINE DType operand_dtype(DType dtype) { return has_dot_product(dtype) ? dtype : FLOAT32; }

// A *beat* is the terms of a sum that one instruction adds. Together they fill a 32-bit lane.
INLINE int terms_per_beat(DType dtype) { return has_dot_product(dtype) ? 2 : 1; }

// Runs the statement with DTYPE as a constant, so that what it inlines is specialised.
#define WITH_DTYPE(dtype, ...) \
    switch (dtype) { \
        case BFLOAT16: { const DType DTYPE = BFLOAT16; __VA_ARGS__; break; } \
        case FLOAT16: { const DType DTYPE = FLOAT16; __VA_ARGS__; break; } \
        default: { const DType DTYPE = FLOAT32; __VA_ARGS__; break; } \
    }

// The same for operand_dtype(dtype).
#define WITH_OPERAND_DTYPE(dtype, ...) \
    if (has_dot_product(dtype)) { const DType DTYPE = BFLOAT16; __VA_ARGS__; } \
    else { const DType DTYPE = FLOAT32; __VA_ARGS__; }

INLINE words zero_extended(halves h) {
#if defined(USE_AVX512)
    return (words)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(USE_AVX2)
    return (words)_mm256_cvtepu16_epi32((__m128i)h);
#elif defined(USE_NEON)
    return (words)vmovl_u16((uint16x4_t)h);
#else
    return __builtin_convertvector(h, words);
#endif
}

INLINE floats from_float16(halves h) {
#if defined(USE_AVX512)
    return _mm512_cvtph_ps((__m256i)h);
#elif defined(USE_AVX2)
    return _mm256_cvtph_ps((__m128i)h);
#elif defined(USE_NEON)
    return vcvt_f32_f16((float16x4_t)h);
#else
    const words bits = zero_extended(h);
    const ints magnitude = (ints)(bits & 0x7fff);
    const ints normal = (magnitude << 13) + ((127 - 15) << 23);
    const ints normal_or_special = normal | ((magnitude >= 0x7c00) & 0x7f800000);
    const floats subnormal = __builtin_convertvector(magnitude, floats) * 0x1p-24f;
    return (floats)((words)where(magnitude < 0x400, subnormal, (floats)normal_or_special) | (bits & 0x8000) << 16);
#endif
}

// Both conversions round to nearest, ties to even, and keep NaN, as torch does.
INLINE halves to_float16(floats v) {
#if defined(USE_AVX512)
    return (halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_AVX2)
    return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_NEON)
    return (halves)vcvt_f16_f32(v);
#else
    const words bits = (words)v & 0x7fffffff;
    const floats magnitude = (floats)bits;
    const words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Near 0.5 a float32 counts in steps of 2^-24, as a subnormal float16 does.
    const words subnormal = (words)(magnitude + 0.5f) - (words)splat(0.5f);
    const ints special = 0x7c00 | ((v != v) & 0x200);
    const floats finite = where(magnitude < 0x1p-14f, (floats)subnormal, (floats)normal);
    const words unsigned_half = (words)where(magnitude < 0x1p16f, finite, (floats)special);
    return __builtin_convertvector(unsigned_half | ((words)v >> 16 & 0x8000), halves);
#endif
}

INLINE halves to_bfloat16(floats v) {
#if defined(USE_BF16_DOT)
    return (halves)_mm512_cvtneps_pbh(v);  // a subnormal number becomes 0, which it is to all arithmetic here
#else
    const words rounded = (words)v + 0x7fff + ((words)v >> 16 & 1);
    return __builtin_convertvector((words)where(v == v, (floats)rounded, splat(NAN)) >> 16, halves);
#endif
}

// The same, but it saturates, infinities too.
INLINE quarters to_float8(DType dtype, floats v) {
    const int mantissa_bits = dtype == FLOAT8_E4M3 ? 3 : 2, dropped = 23 - mantissa_bits;
    const int bias = dtype == FLOAT8_E4M3 ? 7 : 15;
    const float largest = dtype == FLOAT8_E4M3 ? 448 : 57344, smallest_normal = 2.0f / (1 << bias);
    const floats unbounded = (floats)((words)v & 0x7fffffff);
    const floats magnitude = where(unbounded < largest, unbounded, splat(largest));
    const words bits = (words)magnitude;
    const words normal = (bits - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    const floats coarse = splat(smallest_normal * (1 << dropped));  // near it, a float32 counts in subnormal steps
    const words subnormal = (words)(magnitude + coarse) - (words)coarse;
    const words code = (words)where(magnitude < smallest_normal, (floats)subnormal, (floats)normal);
    return __builtin_convertvector(code | (words)((v != v) & 0x7f) | ((words)v >> 24 & 0x80), quarters);
}

// Not for 8 bits, which cache.h loads in pairs.
INLINE floats load_as(DType dtype, const void *from) {
    if (dtype == FLOAT32) return load(from);
    halves h;
    memcpy(&h, from, sizeof h);
    return dtype == FLOAT16 ? from_float16(h) : (floats)(zero_extended(h) << 16);
}

INLINE void store_as(DType dtype, void *to, floats v) {
    if (dtype == FLOAT32) {
        store(to, v);
    } else if (is_float8(dtype)) {
        const quarters q = to_float8(dtype, v);
        memcpy(to, &q, sizeof q);
    } else {
        const halves h = dtype == FLOAT16 ? to_float16(v) : to_bfloat16(v);
        memcpy(to, &h, sizeof h);
    }
}

// As load_first, for numbers that lie `stride` numbers apart.
INLINE floats gather(DType dtype, const char *from, int64_t stride, int64_t count) {
    if (stride == 1 && count >= LANES) return load_as(dtype, from);
    const int64_t size = size_of(dtype);
    char numbers[sizeof(floats)] = {0};
    for (int lane = 0; lane < min(count, LANES); lane++)
        memcpy(numbers + lane * size, from + lane * stride * size, size);
    return load_as(dtype, numbers);
}

// As store_first, for numbers that lie `stride` numbers apart.
INLINE void scatter(DType dtype, char *to, int64_t stride, floats v, int64_t count) {
    if (stride == 1 && count >= LANES) {
        store_as(dtype, to, v);
        return;
    }
    const int64_t size = size_of(dtype);
    char numbers[sizeof(floats)];
    store_as(dtype, numbers, v);
    for (int lane = 0; lane < min(count, LANES); lane++)
        memcpy(to + lane * stride * size, numbers + lane * size, size);
}
