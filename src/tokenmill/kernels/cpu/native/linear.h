// The two halves of a matmul on a block of rows, for operations that share out the work themselves.
#pragma once

#include "product.h"

// Rows whose bands lie in the workspace together, from its start.
typedef struct {
    const Linear *op;
    const int32_t *sources;  // the row of x that each of its rows takes; null: its own
    int64_t first_row, rows, bands;
    int64_t row_bytes, panel_bytes;
    int64_t to_next_strip;  // in bytes, from the strip that is multiplied to the one that it prefetches
} Block;

INLINE int64_t band_row_bytes(const Matrix *matrix) {
    return is_quantised(matrix) ? quantised_row_bytes(matrix) : dense_row_bytes(matrix->dtype, matrix->inputs);
}

INLINE int64_t any_panel_bytes(const Matrix *matrix) {
    return is_quantised(matrix) ? quantised_panel_bytes(matrix) : panel_bytes(matrix);
}

INLINE int64_t count_bands(const Matrix *matrix, int64_t rows) {
    return is_quantised(matrix) ? divide_up(rows, QUANTISED_TILE_ROWS) : divide_up(rows, TILE_ROWS);
}

INLINE Block block_of(const Linear *op, int64_t first_row, int64_t rows) {
    const int64_t bytes = any_panel_bytes(&op->matrix);
    return (Block){.op = op,
                   .first_row = first_row,
                   .rows = rows,
                   .bands = count_bands(&op->matrix, rows),
                   .row_bytes = band_row_bytes(&op->matrix),
                   .panel_bytes = bytes,
                   .to_next_strip = STRIP * bytes};
}

// Normalises a band's rows into the workspace.
void arrange_band(const Block *block, int64_t index);

// Multiplies an arranged band by a strip, and finishes that part of the product.
void multiply_strip(const Block *block, int64_t index, int64_t strip);
