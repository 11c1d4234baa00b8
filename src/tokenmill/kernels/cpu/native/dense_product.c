// Tiles for matrices of floats.
#include "norm.h"
#include "product.h"

void arrange_dense(const Matrix *matrix, const Norm *shared_norm, const float *row, Band band, int64_t r) {
    const Norm norm = *shared_norm;  // a copy, which no store to the band can change
    const DType dtype = matrix->dtype;
    const int64_t inputs = matrix->inputs;
    const Moments moments = moments_of(&norm, row, inputs);
    for (int64_t i = 0; i < inputs; i += LANES)
        store_in_band(dtype, band, r, i, normalized(&norm, moments, row, i, inputs));
}

// Adds a beat of inputs to one panel's sums.
INLINE void multiply_beat(DType dtype, int rows, Pair *sums, const char *x, const char *weights) {
    Pair pair;
    if (has_dot_product(dtype)) {
        pair = (Pair){load(weights), load(weights + sizeof(floats))};
    } else if (dtype == BFLOAT16) {
        const words both = (words)load(weights);
        pair = (Pair){(floats)(both << 16), (floats)(both & 0xffff0000)};
    } else {
        pair = (Pair){load_as(dtype, weights), load_as(dtype, weights + LANES * size_of(dtype))};
    }
    FOR_ROWS(r, rows) add_beat(dtype, &sums[r], x + r * LANES * size_of(operand_dtype(dtype)), pair);
}

INLINE void multiply_tile(DType dtype, int rows, int panels, const char *x, const char *weights, int64_t panel_bytes,
                          Lookahead ahead, Pair *out) {
    const int inputs_per_beat = terms_per_beat(dtype);
    const int x_size = size_of(operand_dtype(dtype)), input_bytes = PANEL * size_of(dtype);
    Pair sums[TILE_ROWS];
    FOR_ROWS(i, panels * rows) sums[i] = (Pair){{0}, {0}};
    for (const char *end = weights + panel_bytes; weights < end; x += (rows - 1) * LANES * x_size) {
        // Past the end of its panel, each stream goes on in the panel that will take its place.
        const char *wanted = ahead.panels + (ahead.offset < panel_bytes ? 0 : (panels - 1) * panel_bytes);
        UNROLLED for (int line = 0; line < LANES * input_bytes; line += CACHE_LINE, ahead.offset += ahead.step)
            for (int p = 0; p < panels; p++) prefetch(wanted, p * panel_bytes + ahead.offset);
        PARTLY_UNROLLED for (int input = 0; input < LANES; input += inputs_per_beat) {
            UNROLLED for (int p = 0; p < STRIP; p++)
                if (p < panels) multiply_beat(dtype, rows, sums + p * rows, x, weights + p * panel_bytes);
            x += inputs_per_beat * x_size;
            weights += inputs_per_beat * input_bytes;
        }
    }
    FOR_ROWS(i, panels * rows) out[i] = sums[i];
}

void multiply_dense(const Matrix *matrix, Band band, const char *weights, int panels, const Lookahead *ahead,
                    Pair *out) {
    const int64_t bytes = panel_bytes(matrix);
    WITH_DTYPE(matrix->dtype, WITH_ROWS(band.rows, {
        const bool whole_strip = panels_at_once(ROWS) == STRIP && panels == STRIP;
        if (whole_strip) multiply_tile(DTYPE, ROWS, STRIP, band.x, weights, bytes, *ahead, out);
        else multiply_tile(DTYPE, ROWS, 1, band.x, weights, bytes, *ahead, out);
    }));
}
