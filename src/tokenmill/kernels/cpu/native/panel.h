// The layout of a packed matrix.
//
// A *panel* is two vectors of outputs, its *columns*, for every input: [inputs][PANEL]. In a gated matrix the left
// vector holds gates and the right one their values. A *strip* is STRIP panels in a row. Zeros pad the inputs to whole
// vectors, and the outputs to whole strips. kernels.py sizes the memory by the same rules.
#pragma once

#include "dtype.h"

enum { PANEL = 2 * LANES };

// Where a weight lies in its panel, in numbers. Two bfloat16 share a 32-bit lane: two inputs of one column for the dot
// product; otherwise a left and a right column, which one shift and one mask then widen.
INLINE int64_t place_in_panel(DType dtype, int64_t input, int column) {
    if (has_dot_product(dtype)) return (input & ~1) * PANEL + 2 * column + (input & 1);
    if (dtype == BFLOAT16) return input * PANEL + 2 * (column % LANES) + column / LANES;
    return input * PANEL + column;
}

INLINE int64_t panel_bytes(const Matrix *matrix) {
    return round_up(matrix->inputs, LANES) * PANEL * size_of(matrix->dtype);
}

// How many numbers of the product one panel yields.
INLINE int64_t panel_width(const Matrix *matrix) { return matrix->gated ? LANES : PANEL; }

INLINE int64_t count_strips(const Matrix *matrix) { return divide_up(matrix->width, STRIP * panel_width(matrix)); }

// Neighbouring rows of the checkpoint's weight. `count` may be above LANES, or for padding below 1.
typedef struct {
    int64_t first, count;
} Outputs;

// Those that a panel holds in its left vector, which is side 0, or in its right.
INLINE Outputs outputs_of(const Matrix *matrix, int64_t panel, int side) {
    const int64_t column = panel * panel_width(matrix) + (matrix->gated ? 0 : side * LANES);
    return (Outputs){column + (matrix->gated ? side * matrix->width : 0), matrix->width - column};
}

// The row of the checkpoint's weight that a panel's column holds, or -1 for padding.
INLINE int64_t output_of(const Matrix *matrix, int64_t panel, int column) {
    const Outputs outputs = outputs_of(matrix, panel, column / LANES);
    return column % LANES < outputs.count ? outputs.first + column % LANES : -1;
}
