// A query's running softmax. Its arithmetic depends on the scores that the query sees, and on nothing else.
#pragma once

#include <float.h>

#include "dtype.h"
#include "elementary.h"

#define SPAN_UNROLLED _Pragma("GCC unroll 4")  // a span of the widest vectors then stays in registers

enum { HEADROOM = 8 };  // how far a score may exceed the top before the top moves, which it then seldom does

// Over one segment of keys. The weights, and the query's output with them, are relative to exp(top).
typedef struct {
    float top;
    floats totals;  // of the weights, lane by lane
} Softmax;

// The same over whole segments.
typedef struct {
    float top, total;
} Tally;

static const Softmax EMPTY_SOFTMAX = {-FLT_MAX, {0}};
static const Tally EMPTY_TALLY = {-FLT_MAX, 0};

INLINE Tally tally_of(const Softmax *softmax) { return (Tally){softmax->top, sum_of_lanes(softmax->totals)}; }

// Turns the scores of `keys` into weights of `dtype`, which are exactly 0 outside `visible`. It works on whole vectors.
INLINE void weigh(DType dtype, Softmax *softmax, Range keys, Range visible, float *scores, float *output,
                  int64_t head_size) {
    const int32_t first = keys.first / LANES * LANES, end = round_up(keys.end, LANES);
    if (first < visible.first || end > visible.end)
        for (int32_t i = first; i < end; i += LANES) {
            const ints key = lane_numbers() + i, seen = (key >= (int32_t)visible.first) & (key < (int32_t)visible.end);
            store(scores + i, where(seen, load(scores + i), splat(-INFINITY)));
        }
    float top = softmax->top;
    floats totals = softmax->totals, tops = splat(top);
    SPAN_UNROLLED for (int32_t i = first; i < end; i += LANES) tops = larger(load(scores + i), tops);
    if (any_lane(tops > top + HEADROOM)) {
        const float higher = largest_lane(tops);
        if (top > EMPTY_SOFTMAX.top) {
            const floats shrink = exponential(splat(top - higher));
            for (int64_t i = 0; i < head_size; i += LANES) store(output + i, load(output + i) * shrink);
            totals *= shrink;
        }
        top = higher;
    }
    SPAN_UNROLLED for (int32_t i = first; i < end; i += LANES) {
        char *weights = (char *)scores + i * size_of(dtype);
        const floats lowered = load(scores + i) - top;
        store_as(dtype, weights, dtype == BFLOAT16 ? rough_exponential(lowered) : exponential(lowered));
        totals += load_as(dtype, weights);  // as they were rounded
    }
    *softmax = (Softmax){top, totals};
}

// Adds a segment's tally and output to those of the segments before it. An empty segment changes nothing.
static void fold(Tally *tally, float *result, Tally part, const float *output, int64_t head_size) {
    const float top = part.top > tally->top ? part.top : tally->top;
    const floats shrinks = exponential((floats){tally->top - top, part.top - top});
    for (int64_t i = 0, left = head_size; left > 0; i += LANES, left -= LANES)
        store_first(result + i, load_first(result + i, left) * shrinks[0] + load_first(output + i, left) * shrinks[1],
                    left);
    *tally = (Tally){top, tally->total * shrinks[0] + part.total * shrinks[1]};
}
