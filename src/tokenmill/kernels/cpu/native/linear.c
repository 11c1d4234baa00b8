// out (+)= activation(norm(x) @ matrix.T + bias)
//
// Two parallel loops. The first normalises the rows into bands, and computes the adapters' changes. The second
// multiplies bands by strips, and finishes each tile as it leaves the registers.
#include "adapters.h"
#include "elementary.h"
#include "product.h"

enum { BANDS_PER_ITEM = 4 };

// As many rows as the workspace holds.
typedef struct {
    const Linear *op;
    int64_t first_row, rows, bands;
    int64_t items_per_strip;
    int64_t row_bytes, panel_bytes;
} Block;

// Counted from the block's first row.
INLINE int64_t start_of_band(const Block *block, int64_t index) {
    return start_of_part(index, block->bands, block->rows);
}

INLINE Band band_of(const Block *block, int64_t index) {
    const int64_t start = start_of_band(block, index);
    return (Band){start_of_band(block, index + 1) - start, block->op->workspace + start * block->row_bytes};
}

// The items are the bands, and then the runs of the routing.
static void prepare_item(const void *context, int64_t item, Thread thread) {
    const Block *block = context;
    const Linear *op = block->op;
    if (item >= block->bands) {
        compute_changes(op, item - block->bands, block->first_row, block->rows, thread);
        return;
    }
    const Band band = band_of(block, item);
    const float *row = op->x + (block->first_row + start_of_band(block, item)) * op->matrix.inputs;
    for (int64_t r = 0; r < band.rows; r++, row += op->matrix.inputs)
        (is_quantised(&op->matrix) ? arrange_quantised : arrange_dense)(&op->matrix, &op->norm, row, band, r);
}

// Changes one panel's sums for the `rows` rows from the block's row `start`.
static void adapt_panel(const Block *block, int64_t start, int64_t rows, Pair *sums, int64_t panel) {
    const Adapters *adapters = &block->op->adapters;
    const Outputs left = outputs_of(&block->op->matrix, panel, 0), right = outputs_of(&block->op->matrix, panel, 1);
    for (int64_t r = 0; r < rows; r++) {
        const int64_t slot = slot_of(adapters, block->first_row + start + r);
        if (slot < 0) continue;
        sums[r].left = adapted(adapters, slot, start + r, left.first, left.count, sums[r].left);
        sums[r].right = adapted(adapters, slot, start + r, right.first, right.count, sums[r].right);
    }
}

INLINE floats bias_at(const Matrix *matrix, int64_t output, int64_t count) {
    return matrix->bias ? load_first(matrix->bias + output, count) : splat(0);
}

// One vector of columns of the product, from `column`: the left of each pair of sums, or the right, or both if gated.
INLINE void finish_vector(const Linear *op, int64_t first_row, int64_t rows, const Pair *sums, bool right,
                          int64_t column) {
    const Matrix matrix = op->matrix;
    const int64_t count = matrix.width - column;
    if (count <= 0) return;
    const floats bias = bias_at(&matrix, column, count);
    const floats value_bias = matrix.gated ? bias_at(&matrix, matrix.width + column, count) : splat(0);
    float *out = op->out + first_row * matrix.width + column;
    for (int64_t r = 0; r < rows; r++, out += matrix.width) {
        floats y = activate(op->activation, (right ? sums[r].right : sums[r].left) + bias);
        if (matrix.gated) y *= sums[r].right + value_bias;
        if (op->accumulate) y += load_first(out, count);
        store_first(out, y, count);
    }
}

static void finish_panel(const Block *block, int64_t start, int64_t rows, Pair *sums, int64_t panel) {
    const Linear *op = block->op;
    const int64_t column = panel * panel_width(&op->matrix);
    if (op->adapters.token_slots) adapt_panel(block, start, rows, sums, panel);
    finish_vector(op, block->first_row + start, rows, sums, false, column);
    if (!op->matrix.gated) finish_vector(op, block->first_row + start, rows, sums, true, column + LANES);
}

// A lone band is bound by memory. Several share the fetching of the next strip.
static Lookahead lookahead_of(const Block *block, int64_t band, const char *weights) {
    if (block->bands == 1) return just_ahead(weights, panels_at_once(block->rows));
    return (Lookahead){weights + STRIP * block->panel_bytes, block->panel_bytes * band / block->bands,
                       divide_up(CACHE_LINE, block->bands)};
}

static void multiply_item(const void *context, int64_t item, Thread thread) {
    (void)thread;
    const Block *block = context;
    const Matrix *matrix = &block->op->matrix;
    const int64_t first_panel = item / block->items_per_strip * STRIP;
    const int64_t first_band = item % block->items_per_strip * BANDS_PER_ITEM;
    for (int64_t index = first_band; index < min(first_band + BANDS_PER_ITEM, block->bands); index++) {
        const Band band = band_of(block, index);
        const int64_t start = start_of_band(block, index);
        const int panels = panels_at_once(band.rows);
        for (int64_t panel = first_panel; panel < first_panel + STRIP; panel += panels) {
            const char *weights = matrix->data + panel * block->panel_bytes;
            Pair sums[TILE_ROWS];
            const Lookahead ahead = lookahead_of(block, index, weights);
            if (is_quantised(matrix)) multiply_quantised(matrix, band, weights, ahead, sums);
            else multiply_dense(matrix, band, weights, panels, ahead, sums);
            for (int p = 0; p < panels; p++) finish_panel(block, start, band.rows, sums + p * band.rows, panel + p);
        }
    }
}

void op_linear(Pool *pool, const void *arguments, int64_t rows) {
    const Linear *op = arguments;
    const Matrix *matrix = &op->matrix;
    const int64_t blocks = divide_up(rows, op->workspace_rows);
    Block block = {
        .op = op,
        .row_bytes = is_quantised(matrix) ? quantised_row_bytes(matrix) : dense_row_bytes(matrix->dtype, matrix->inputs),
        .panel_bytes = is_quantised(matrix) ? quantised_panel_bytes(matrix) : panel_bytes(matrix),
    };
    for (int64_t index = 0; index < blocks; index++) {
        block.first_row = start_of_part(index, blocks, rows);
        block.rows = start_of_part(index + 1, blocks, rows) - block.first_row;
        block.bands = divide_up(block.rows, TILE_ROWS);
        block.items_per_strip = divide_up(block.bands, BANDS_PER_ITEM);
        parallel_for(pool, block.bands + op->adapters.num_places / RUN, prepare_item, &block);
        parallel_for(pool, count_strips(matrix) * block.items_per_strip, multiply_item, &block);
    }
}
