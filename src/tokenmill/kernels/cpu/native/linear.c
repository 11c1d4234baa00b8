// out (+)= activation(norm(x) @ matrix.T + bias)
//
// Two parallel loops. The first normalises the rows into bands, and computes the adapters' changes. The second
// multiplies bands by strips, and finishes each tile as it leaves the registers.
#include "linear.h"

#include "adapters.h"
#include "elementary.h"

enum { BANDS_PER_ITEM = 4 };

// Counted from the block's first row.
INLINE int64_t start_of_band(const Block *block, int64_t index) {
    return start_of_part(index, block->bands, block->rows);
}

INLINE Band band_of(const Block *block, int64_t index) {
    const int64_t start = start_of_band(block, index);
    return (Band){start_of_band(block, index + 1) - start, block->op->workspace + start * block->row_bytes};
}

void arrange_band(const Block *block, int64_t index) {
    const Linear *op = block->op;
    const Band band = band_of(block, index);
    for (int64_t r = 0, row = block->first_row + start_of_band(block, index); r < band.rows; r++, row++) {
        const float *x = op->x + (block->sources ? block->sources[row] : row) * op->matrix.inputs;
        (is_quantised(&op->matrix) ? arrange_quantised : arrange_dense)(&op->matrix, &op->norm, x, band, r);
    }
}

// The items are the bands, and then the runs of the routing.
static void prepare_item(const void *context, int64_t item, Thread thread) {
    const Block *block = context;
    if (item < block->bands) arrange_band(block, item);
    else compute_changes(block->op, item - block->bands, block->first_row, block->rows, thread);
}

// Looks up a band's adapters, and prefetches their part of a strip, which arrives while the tiles are computed.
static void find_adaptations(const Block *block, int64_t start, int64_t rows, int64_t first_panel, Adaptation *found) {
    const Linear *op = block->op;
    const int64_t left = outputs_of(&op->matrix, first_panel, 0).first;
    const int64_t right = op->matrix.gated ? left + op->matrix.width : left + STRIP * LANES;
    for (int64_t r = 0; r < rows; r++) {
        found[r] = adaptation_of(&op->adapters, block->first_row + start + r, start + r);
        if (!found[r].change) continue;
        UNROLLED for (size_t line = 0; line < STRIP * sizeof(floats); line += CACHE_LINE) {
            prefetch(found[r].change + left, line), prefetch(found[r].change + right, line);
            prefetch(found[r].gains + left, line), prefetch(found[r].gains + right, line);
        }
    }
}

static void adapt_panel(const Matrix *matrix, const Adaptation *adaptations, int64_t rows, Pair *sums, int64_t panel) {
    const Outputs left = outputs_of(matrix, panel, 0), right = outputs_of(matrix, panel, 1);
    for (int64_t r = 0; r < rows; r++) {
        if (!adaptations[r].change) continue;
        sums[r].left = adapted(adaptations[r], left, sums[r].left);
        sums[r].right = adapted(adaptations[r], right, sums[r].right);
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
        if (matrix.gated) y *= gated_value(op->activation, sums[r].right + value_bias);
        if (op->accumulate) y += load_first(out, count);
        store_first(out, y, count);
    }
}

static void finish_panel(const Linear *op, int64_t first_row, int64_t rows, const Pair *sums, int64_t panel) {
    const int64_t column = panel * panel_width(&op->matrix);
    finish_vector(op, first_row, rows, sums, false, column);
    if (!op->matrix.gated) finish_vector(op, first_row, rows, sums, true, column + LANES);
}

// A strip's part of each row lies on lines of its own, far apart, which the processor would not fetch ahead by itself.
static void prefetch_product(const Linear *op, int64_t first_row, int64_t rows, int64_t first_panel) {
    const int64_t width = op->matrix.width, columns = panel_width(&op->matrix);
    const float *out = op->out + first_row * width + first_panel * columns;
    for (int64_t r = 0; r < rows; r++, out += width)
        for (size_t line = 0; line < STRIP * columns * sizeof *out; line += CACHE_LINE) prefetch(out, line);
}

// Bands share the fetching of the next strip. A lone band on floats does better to look only a little way ahead.
static Lookahead lookahead_of(const Block *block, int64_t band, const char *weights) {
    if (block->bands == 1 && !is_quantised(&block->op->matrix)) return just_ahead(weights, panels_at_once(block->rows));
    return (Lookahead){weights + block->to_next_strip, block->panel_bytes * band / block->bands,
                       divide_up(CACHE_LINE, block->bands)};
}

void multiply_strip(const Block *block, int64_t index, int64_t strip) {
    const Linear *op = block->op;
    const Band band = band_of(block, index);
    const int64_t start = start_of_band(block, index), first_panel = strip * STRIP;
    const int panels = panels_at_once(band.rows);
    const bool has_adapters = op->adapters.token_slots;
    Adaptation adaptations[TILE_ROWS];
    if (has_adapters) find_adaptations(block, start, band.rows, first_panel, adaptations);
    prefetch_product(op, block->first_row + start, band.rows, first_panel);
    for (int64_t panel = first_panel; panel < first_panel + STRIP; panel += panels) {
        const char *weights = op->matrix.data + panel * block->panel_bytes;
        const Lookahead ahead = lookahead_of(block, index, weights);
        Pair sums[TILE_ROWS];
        if (is_quantised(&op->matrix)) multiply_quantised(&op->matrix, band, weights, &ahead, sums);
        else multiply_dense(&op->matrix, band, weights, panels, &ahead, sums);
        for (int p = 0; p < panels; p++) {
            if (has_adapters) adapt_panel(&op->matrix, adaptations, band.rows, sums + p * band.rows, panel + p);
            finish_panel(op, block->first_row + start, band.rows, sums + p * band.rows, panel + p);
        }
    }
}

INLINE int64_t items_per_strip(const Block *block) { return divide_up(block->bands, BANDS_PER_ITEM); }

static void multiply_item(const void *context, int64_t item, Thread thread) {
    (void)thread;
    const Block *block = context;
    const int64_t strip = item / items_per_strip(block), first_band = item % items_per_strip(block) * BANDS_PER_ITEM;
    for (int64_t index = first_band; index < min(first_band + BANDS_PER_ITEM, block->bands); index++)
        multiply_strip(block, index, strip);
}

void op_linear(Pool *pool, const void *arguments, int64_t rows) {
    const Linear *op = arguments;
    for (int64_t index = 0, blocks = divide_up(rows, op->workspace_rows); index < blocks; index++) {
        const int64_t first_row = start_of_part(index, blocks, rows);
        const Block block = block_of(op, first_row, start_of_part(index + 1, blocks, rows) - first_row);
        parallel_for(pool, block.bands + op->adapters.num_places / RUN, prepare_item, &block);
        parallel_for(pool, count_strips(&op->matrix) * items_per_strip(&block), multiply_item, &block);
    }
}
