// Tiles for the two products of attention, whose right operands lie in the cache.
//
// One tile alone widens the operand in registers. Several share a *panel* of floats, into which it is widened once.
// Widening is exact, so both give the same sums.
#pragma once

#include "cache.h"
#include "tile.h"

enum {
    SPAN = 64,  // keys
    // A query, its scores and its output. It has an odd number of cache lines, so that rows fall in different sets.
    ROW = MAX_HEAD_SIZE + SPAN + MAX_HEAD_SIZE + CACHE_LINE / sizeof(float),
    STREAMS = LANES < PAGE ? 1 : 2,  // of prefetches: a pair of the widest vectors of keys takes two pages
};

// Consecutive terms of a tile's sums: `depth` pairs of vectors from the cache.
typedef struct {
    const char *left, *right;
    int64_t depth;
    const char *wanted[2];  // reading prefetches as many bytes from here on, so that memory is kept evenly busy
} Terms;

typedef struct {
    DType dtype;
    int64_t stride;  // in bytes, from one term to the next
    Terms *parts;
    int count;
} Operand;

// Reads the first term, and leaves the rest.
INLINE Pair take_term(DType dtype, Terms *terms, int64_t stride) {
    const Pair pair = load_from_cache(dtype, terms->left, terms->right);
    UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
        prefetch(terms->wanted[stream], 0);
        terms->wanted[stream] += 2 * LANES / STREAMS * size_of(dtype);
    }
    terms->left += stride;
    terms->right += stride;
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
        Terms terms = operand->parts[part];
        const float *end = x + terms.depth;
        PARTLY_UNROLLED for (; x < end; x++) {
            const Pair pair = take_term(dtype, &terms, operand->stride);
            FOR_ROWS(r, rows) add_products(&sums[r], x[r * ROW], pair);
        }
    }
    store_sums(sums, rows, out);
}

INLINE void panel_tile(int rows, const float *x, const Pair *panel, int64_t depth, bool accumulate, float *out) {
    Pair sums[TILE_ROWS];
    load_sums(sums, rows, accumulate, out);
    const Pair *end = panel + depth;
    PARTLY_UNROLLED for (; panel < end; panel++, x++) {
        const Pair pair = {panel->left, panel->right};
        FOR_ROWS(r, rows) add_products(&sums[r], x[r * ROW], pair);
    }
    store_sums(sums, rows, out);
}

// out[rows][2 * LANES] (+)= x[rows][all terms] @ operand
static void multiply_cached(int rows, const float *x, const Operand *operand, bool accumulate, float *out) {
    WITH_CACHE_DTYPE(operand->dtype, WITH_ROWS(rows, cached_tile(DTYPE, ROWS, x, operand, accumulate, out)));
}

static void multiply_panel(int rows, const float *x, const Pair *panel, int64_t depth, bool accumulate, float *out) {
    WITH_ROWS(rows, panel_tile(ROWS, x, panel, depth, accumulate, out));
}

static void widen(const Operand *operand, Pair *panel) {
    const int64_t stride = operand->stride;
    WITH_CACHE_DTYPE(operand->dtype, for (int part = 0; part < operand->count; part++) {
        Terms terms = operand->parts[part];
        for (int64_t term = 0; term < terms.depth; term++, panel++) {
            const Pair pair = take_term(DTYPE, &terms, stride);
            panel->left = pair.left, panel->right = pair.right;
        }
    });
}
