// RMSNorm and LayerNorm in two halves, so that a kernel can apply them while it moves a row for its own reasons.
#pragma once

#include "operations.h"
#include "vector.h"

typedef struct {
    float mean;  // 0 unless the norm is centered
    float inverse_deviation;
} Moments;

INLINE Moments moments_of(const Norm *norm, const float *row, int64_t size) {
    if (!norm->gain) return (Moments){0, 1};
    floats sum = {0}, squares = {0};
    if (norm->centered)
        for (int64_t i = 0; i < size; i += LANES) sum += load_first(row + i, size - i);
    const float mean = sum_of_lanes(sum) / size;
    for (int64_t i = 0; i < size; i += LANES) {
        floats offset = load_first(row + i, size - i) - mean;
        if (size - i < LANES) offset = where(lane_numbers() < (int32_t)(size - i), offset, splat(0));
        squares = multiply_add(offset, offset, squares);
    }
    return (Moments){mean, 1 / sqrtf(sum_of_lanes(squares) / size + (float)norm->eps)};
}

// The normalised row's vector that starts at i. Lanes past the row's end are 0.
INLINE floats normalized(const Norm *norm, Moments moments, const float *row, int64_t i, int64_t size) {
    floats x = load_first(row + i, size - i);
    if (!norm->gain) return x;
    x = (x - moments.mean) * moments.inverse_deviation * load_first(norm->gain + i, size - i);
    return norm->bias ? x + load_first(norm->bias + i, size - i) : x;
}

// `out` may be `row`.
INLINE void normalize_row(const Norm *norm, const float *row, float *out, int64_t size) {
    const Moments moments = moments_of(norm, row, size);
    for (int64_t i = 0; i < size; i += LANES) store_first(out + i, normalized(norm, moments, row, i, size), size - i);
}
