// A *tile* is the part of a product whose sums stay in registers: up to TILE_ROWS rows by two vectors of columns.
//
// Lanes run across columns, never along the sum. So every sum takes its terms one by one and in order, and comes out
// the same whatever shares its tile.
#pragma once

#include "dtype.h"

typedef struct {
    floats left, right;
} Pair;

INLINE void add_products(Pair *sums, float x, Pair weights) {
    sums->left = multiply_add(splat(x), weights.left, sums->left);
    sums->right = multiply_add(splat(x), weights.right, sums->right);
}

// The same for a beat of numbers at `x`, and as many weights in each lane.
INLINE void add_beat(DType dtype, Pair *sums, const void *x, Pair weights) {
#if defined(USE_BF16_DOT)
    if (has_dot_product(dtype)) {
        int32_t both;
        memcpy(&both, x, sizeof both);
        const __m512bh spread = (__m512bh)(both + (ints){0});
        sums->left = _mm512_dpbf16_ps(sums->left, spread, (__m512bh)weights.left);
        sums->right = _mm512_dpbf16_ps(sums->right, spread, (__m512bh)weights.right);
        return;
    }
#endif
    (void)dtype;
    add_products(sums, *(const float *)x, weights);
}

// For a tile's innermost loop. Unrolled in full, it makes gcc move the sums between registers and spill some.
#define PARTLY_UNROLLED _Pragma("GCC unroll 2")

// Fixes a sum at this point. Integer additions may be reordered, and gcc would spill the products that it put off.
#if defined(__x86_64__)
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector) (void)(vector)
#endif

// A loop whose bound is constant even before inlining, which clang needs to keep an array of sums in registers.
#define FOR_ROWS(r, rows) UNROLLED for (int r = 0; r < TILE_ROWS; r++) if (r < (rows))

// Runs the statement with ROWS as a constant, from 1 to TILE_ROWS.
#define WITH_ROWS(rows, ...) \
    switch (rows) { \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) ROWS_CASE(4, __VA_ARGS__) \
        ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) \
        ROWS_CASE(9, __VA_ARGS__) ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__) \
    }
#define ROWS_CASE(n, ...) \
    case n: \
        if (n <= TILE_ROWS) { enum { ROWS = n <= TILE_ROWS ? n : 1 }; __VA_ARGS__; } \
        break;

_Static_assert(TILE_ROWS <= 12, "WITH_ROWS needs a case for every height");

// Splits `rows` into `parts` runs whose lengths differ by at most one: a short tile would leave the processor idle.
INLINE int64_t start_of_part(int64_t part, int64_t parts, int64_t rows) { return part * rows / parts; }
