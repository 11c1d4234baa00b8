// Rows of logits, which seldom fill whole vectors.
#pragma once

#include "vector.h"

// Past the end of the row there is -inf.
INLINE floats load_logits(const float *logits, int64_t i, int64_t size) {
    if (size - i >= LANES) return load(logits + i);
    return where(lane_numbers() < (int32_t)(size - i), load_first(logits + i, size - i), splat(-INFINITY));
}

// One long float32 sum would lose the small weights of a large vocabulary, so runs of this many are added in double.
enum { SUMMED_RUN = 32 * LANES };
