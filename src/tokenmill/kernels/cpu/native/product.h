// The product of a few rows and a few panels, from which matmuls and adapters are built.
#pragma once

#include "codes.h"

// Up to TILE_ROWS rows of activations, interleaved so that a tile reads them in one stream.
typedef struct {
    int64_t rows;
    char *x;
} Band;

// What a tile prefetches as it works: `offset` bytes into each panel from `panels`, moving on by `step` for each cache
// line that it reads. Calls pass its address: a copy on the stack would wait for the last tile's stores to land.
typedef struct {
    const char *panels;
    int64_t offset, step;
} Lookahead;

// A few rows take several panels at once: that keeps more sums in flight, and more streams coming from memory.
INLINE int panels_at_once(int64_t rows) { return rows * STRIP < TILE_ROWS ? STRIP : 1; }

// For a dense tile that is bound by memory: prefetches just ahead of what it reads.
INLINE Lookahead just_ahead(const char *weights, int panels) {
    enum { BYTES_AHEAD = 2048 };
    return (Lookahead){weights, BYTES_AHEAD / panels, CACHE_LINE};
}

// A dense band is [inputs / LANES][rows][LANES].
INLINE int64_t dense_row_bytes(DType dtype, int64_t inputs) {
    return round_up(inputs, LANES) * size_of(operand_dtype(dtype));
}

// Sets the vector of row `r` that starts at `input`.
INLINE void store_in_band(DType dtype, Band band, int64_t r, int64_t input, floats x) {
    const DType operand = operand_dtype(dtype);
    store_as(operand, band.x + (input * band.rows + r * LANES) * size_of(operand), x);
}

// Makes norm(row) the band's row `r`.
void arrange_dense(const Matrix *matrix, const Norm *norm, const float *row, Band band, int64_t r);

// The band times 1 or panels_at_once(band.rows) neighbouring panels, into out[panels][rows].
void multiply_dense(const Matrix *matrix, Band band, const char *weights, int panels, const Lookahead *ahead,
                    Pair *out);

// A quantised tile's band has, for each group, [rows] of these and then [group_size / CHUNK][rows][CHUNK] operands.
typedef struct {
    float scale;     // of the operands
    uint32_t start;  // minus their sum, times the zero point if it is the default; modulo 2^32
} Rounding;

INLINE int operand_bytes(Code code) { return code == FP8 ? sizeof(float) : sizeof(int16_t); }

INLINE int64_t quantised_row_bytes(const Matrix *matrix) {
    const Encoding *encoding = &matrix->encoding;
    return count_groups(matrix) * (sizeof(Rounding) + encoding->group_size * operand_bytes(encoding->code));
}

// Taller quantised tiles would gain little, and take as long to compile as all the others together.
enum { QUANTISED_TILE_ROWS = TILE_ROWS < 8 ? TILE_ROWS : 8 };

// As their dense namesakes, always on panels_at_once(band.rows) panels.
void arrange_quantised(const Matrix *matrix, const Norm *norm, const float *row, Band band, int64_t r);
void multiply_quantised(const Matrix *matrix, Band band, const char *weights, const Lookahead *ahead, Pair *out);
