// Tiles for the two products of attention, whose right operands lie in the cache.
//
// The operand is taken beat by beat: one term widened to floats or, with the dot product, an even term and the next
// interleaved. One tile alone prepares them in registers. Several share a *panel*, in which they are prepared once.
// Preparing is exact, so both give the same sums.
#pragma once

#include "cache.h"
#include "tile.h"

enum {
    SPAN = 64,  // keys
    // A query, its scores and its output. It has an odd number of cache lines, so that rows fall in different sets.
    ROW = MAX_HEAD_SIZE + SPAN + MAX_HEAD_SIZE + CACHE_LINE / sizeof(float),
    STREAMS = LANES < PAGE ? 1 : 2,  // of prefetches: a pair of the widest vectors of keys takes two pages
};

// Consecutive beats of a tile's sums, each of which gives a pair of vectors.
typedef struct {
    const char *left, *right;
    int64_t depth;
    const char *wanted[2];  // reading prefetches as many bytes from here on, so that memory is kept evenly busy
} Beats;

typedef struct {
    DType dtype;
    Range terms;     // that hold numbers. Its first and last beat may each read one more, which may be NaN.
    int64_t stride;  // in bytes, from one term to the next
    Beats *parts;
    int count;
} Operand;

INLINE Range beats_of(DType dtype, Range terms) {
    return has_dot_product(dtype) ? (Range){terms.first >> 1, (terms.end + 1) >> 1} : terms;
}

// Such an operand needs the panel, where the term too many is cleared.
INLINE bool splits_a_beat(const Operand *operand) {
    return has_dot_product(operand->dtype) && (operand->terms.first | operand->terms.end) & 1;
}

// Reads the first beat, and leaves the rest.
INLINE Pair take_beat(DType dtype, Beats *beats, int64_t stride) {
    const char *left = beats->left, *right = beats->right;
    const Pair pair = has_dot_product(dtype) ? (Pair){interleaved(left, stride), interleaved(right, stride)}
                                             : load_from_cache(dtype, left, right);
    UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
        prefetch(beats->wanted[stream], 0);
        beats->wanted[stream] += 2 * LANES / STREAMS * terms_per_beat(dtype) * size_of(dtype);
    }
    beats->left += terms_per_beat(dtype) * stride;
    beats->right += terms_per_beat(dtype) * stride;
    return pair;
}

INLINE void load_sums(Pair *sums, int rows, bool accumulate, const float *out) {
    FOR_ROWS(r, rows)
        sums[r] = accumulate ? (Pair){load(out + r * ROW), load(out + r * ROW + LANES)} : (Pair){{0}, {0}};
}

INLINE void store_sums(const Pair *sums, int rows, float *out) {
    FOR_ROWS(r, rows) {
        store(out + r * ROW, sums[r].left);
        store(out + r * ROW + LANES, sums[r].right);
    }
}

INLINE void cached_tile(DType dtype, int rows, const float *x, const Operand *operand, bool accumulate, float *out) {
    Pair sums[TILE_ROWS];
    load_sums(sums, rows, accumulate, out);
    for (int part = 0; part < operand->count; part++) {
        Beats beats = operand->parts[part];
        const float *end = x + beats.depth;
        PARTLY_UNROLLED for (; x < end; x++) {
            const Pair pair = take_beat(dtype, &beats, operand->stride);
            FOR_ROWS(r, rows) add_beat(dtype, &sums[r], x + r * ROW, pair);
        }
    }
    store_sums(sums, rows, out);
}

INLINE void panel_tile(DType dtype, int rows, const float *x, const Pair *panel, const Pair *end, bool accumulate,
                       float *out) {
    Pair sums[TILE_ROWS];
    load_sums(sums, rows, accumulate, out);
    PARTLY_UNROLLED for (; panel < end; panel++, x++) {
        const Pair pair = {panel->left, panel->right};
        FOR_ROWS(r, rows) add_beat(dtype, &sums[r], x + r * ROW, pair);
    }
    store_sums(sums, rows, out);
}

// out[rows][2 * LANES] (+)= x[rows][its terms] @ operand. The numbers of x have the type operand_dtype(dtype).
static void multiply_cached(int rows, const float *x, const Operand *operand, bool accumulate, float *out) {
    x += beats_of(operand->dtype, operand->terms).first;
    WITH_CACHE_DTYPE(operand->dtype, WITH_ROWS(rows, cached_tile(DTYPE, ROWS, x, operand, accumulate, out)));
}

// The same for some of a panel's terms. Where their beats hold others too, x must be 0.
static void multiply_panel(DType dtype, int rows, const float *x, const Pair *panel, Range terms, bool accumulate,
                           float *out) {
    const Range beats = beats_of(dtype, terms);
    const Pair *first = panel + beats.first, *end = panel + beats.end;
    WITH_OPERAND_DTYPE(dtype, WITH_ROWS(rows, panel_tile(DTYPE, ROWS, x + beats.first, first, end, accumulate, out)));
}

INLINE void keep_bits(Pair *beat, uint32_t bits) {
    *beat = (Pair){(floats)((words)beat->left & bits), (floats)((words)beat->right & bits)};
}

static void fill_panel(const Operand *operand, Pair *panel) {
    const Range terms = operand->terms;
    const int64_t stride = operand->stride;
    Pair *next = panel + beats_of(operand->dtype, terms).first;
    WITH_CACHE_DTYPE(operand->dtype, for (int part = 0; part < operand->count; part++) {
        Beats beats = operand->parts[part];
        for (int64_t beat = 0; beat < beats.depth; beat++, next++) {
            const Pair pair = take_beat(DTYPE, &beats, stride);
            next->left = pair.left, next->right = pair.right;
        }
    });
    if (!splits_a_beat(operand)) return;
    if (terms.first % 2) keep_bits(&panel[terms.first / 2], 0xffff0000);
    if (terms.end % 2) keep_bits(&panel[terms.end / 2], 0x0000ffff);
}
