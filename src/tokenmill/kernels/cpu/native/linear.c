// out (+)= activation(norm(x) @ matrix.T + bias)
//
// Two parallel loops. The first normalises each *group* of up to TILE_ROWS rows into the workspace, as
// [inputs / LANES][rows][LANES], which a tile reads in one stream. The second multiplies groups by strips, and finishes
// each tile as it leaves the registers.
#include "elementary.h"
#include "norm.h"
#include "panel.h"
#include "tile.h"

enum { GROUPS_PER_ITEM = 4, BYTES_AHEAD = 2048 };

// As many rows as the workspace holds.
typedef struct {
    const Linear *op;
    int64_t first_row, rows, groups;
    int64_t items_per_strip;
} Block;

typedef struct {
    int64_t first_row, rows;
    char *x;
} Group;

// What a tile prefetches as it works: `offset` bytes into each panel from `panels`, moving on by `step` for each cache
// line that it reads.
typedef struct {
    const char *panels;
    int64_t offset, step;
} Lookahead;

INLINE DType operand_dtype(DType matrix_dtype) { return has_dot_product(matrix_dtype) ? matrix_dtype : FLOAT32; }

static Group group_of(const Block *block, int64_t index) {
    const Matrix *matrix = &block->op->matrix;
    const int64_t first = start_of_part(index, block->groups, block->rows);
    const int64_t end = start_of_part(index + 1, block->groups, block->rows);
    const int64_t row_bytes = round_up(matrix->inputs, LANES) * size_of(operand_dtype(matrix->dtype));
    return (Group){block->first_row + first, end - first, block->op->workspace + first * row_bytes};
}

static void prepare_group(const void *context, int64_t index, Thread thread) {
    (void)thread;
    const Block *block = context;
    const Group group = group_of(block, index);
    const Norm norm = block->op->norm;
    const DType dtype = operand_dtype(block->op->matrix.dtype);
    const int64_t inputs = block->op->matrix.inputs;
    for (int64_t r = 0; r < group.rows; r++) {
        const float *row = block->op->x + (group.first_row + r) * inputs;
        const Moments moments = moments_of(&norm, row, inputs);
        for (int64_t i = 0; i < inputs; i += LANES) {
            char *place = group.x + (i * group.rows + r * LANES) * size_of(dtype);
            store_as(dtype, place, normalized(&norm, moments, row, i, inputs));
        }
    }
}

// Adds the terms of one input, or with the dot product of two, to one panel's sums.
INLINE void multiply_step(DType dtype, int rows, Pair *sums, const char *x, const char *weights) {
#if defined(USE_BF16_DOT)
    if (has_dot_product(dtype)) {
        const __m512bh left = (__m512bh)load(weights), right = (__m512bh)load(weights + sizeof(floats));
        FOR_ROWS(r, rows) {
            int32_t two_inputs;
            memcpy(&two_inputs, x + r * LANES * size_of(dtype), sizeof two_inputs);
            const __m512bh spread = (__m512bh)(two_inputs + (ints){0});
            sums[r].left = _mm512_dpbf16_ps(sums[r].left, spread, left);
            sums[r].right = _mm512_dpbf16_ps(sums[r].right, spread, right);
        }
        return;
    }
#endif
    Pair pair;
    if (dtype == BFLOAT16) {
        const words both = (words)load(weights);
        pair = (Pair){(floats)(both << 16), (floats)(both & 0xffff0000)};
    } else {
        pair = (Pair){load_as(dtype, weights), load_as(dtype, weights + LANES * size_of(dtype))};
    }
    FOR_ROWS(r, rows) add_products(&sums[r], ((const float *)x)[r * LANES], pair);
}

// A group times `panels` neighbouring panels, into out[panels][rows].
INLINE void multiply_tile(DType dtype, int rows, int panels, const char *x, const char *weights, int64_t panel_bytes,
                          Lookahead ahead, Pair *out) {
    const int inputs_per_step = has_dot_product(dtype) ? 2 : 1;
    const int x_size = size_of(operand_dtype(dtype)), input_bytes = PANEL * size_of(dtype);
    Pair sums[TILE_ROWS];
    FOR_ROWS(i, panels * rows) sums[i] = (Pair){{0}, {0}};
    for (const char *end = weights + panel_bytes; weights < end; x += (rows - 1) * LANES * x_size) {
        // Past the end of its panel, each stream goes on in the panel that will take its place.
        const char *wanted = ahead.panels + (ahead.offset < panel_bytes ? 0 : (panels - 1) * panel_bytes);
        UNROLLED for (int line = 0; line < LANES * input_bytes; line += CACHE_LINE, ahead.offset += ahead.step)
            for (int p = 0; p < panels; p++) prefetch(wanted, p * panel_bytes + ahead.offset);
        PARTLY_UNROLLED for (int input = 0; input < LANES; input += inputs_per_step) {
            UNROLLED for (int p = 0; p < STRIP; p++)
                if (p < panels) multiply_step(dtype, rows, sums + p * rows, x, weights + p * panel_bytes);
            x += inputs_per_step * x_size;
            weights += inputs_per_step * input_bytes;
        }
    }
    FOR_ROWS(i, panels * rows) out[i] = sums[i];
}

// A few rows take several panels at once: that keeps more sums in flight, and more streams coming from memory.
INLINE int panels_at_once(int64_t rows) { return rows * STRIP < TILE_ROWS ? STRIP : 1; }

static __attribute__((noinline)) void multiply(DType dtype, Group group, const char *weights, int64_t panel_bytes,
                                               Lookahead ahead, Pair *out) {
    WITH_DTYPE(dtype, WITH_ROWS(group.rows, multiply_tile(DTYPE, ROWS, panels_at_once(ROWS), group.x, weights,
                                                          panel_bytes, ahead, out)));
}

INLINE floats bias_at(const Matrix *matrix, int64_t output, int64_t count) {
    return matrix->bias ? load_first(matrix->bias + output, count) : splat(0);
}

// One vector of columns of the product, from `column`: the left of each pair of sums, or the right, or both if gated.
INLINE void finish_vector(const Linear *op, Group group, const Pair *sums, bool right, int64_t column) {
    const Matrix matrix = op->matrix;
    const int64_t count = matrix.width - column;
    if (count <= 0) return;
    const floats bias = bias_at(&matrix, column, count);
    const floats value_bias = matrix.gated ? bias_at(&matrix, matrix.width + column, count) : splat(0);
    float *out = op->out + group.first_row * matrix.width + column;
    for (int64_t r = 0; r < group.rows; r++, out += matrix.width) {
        floats y = activate(op->activation, (right ? sums[r].right : sums[r].left) + bias);
        if (matrix.gated) y *= sums[r].right + value_bias;
        if (op->accumulate) y += load_first(out, count);
        store_first(out, y, count);
    }
}

static void finish_panel(const Linear *op, Group group, const Pair *sums, int64_t panel) {
    const int64_t column = panel * panel_width(&op->matrix);
    finish_vector(op, group, sums, false, column);
    if (!op->matrix.gated) finish_vector(op, group, sums, true, column + LANES);
}

// A lone group is bound by memory, and prefetches just ahead of itself. Several share the fetching of the next strip.
static Lookahead lookahead_of(const Block *block, int64_t group, const char *weights, int64_t panel_bytes) {
    if (block->groups == 1) return (Lookahead){weights, BYTES_AHEAD / panels_at_once(block->rows), CACHE_LINE};
    return (Lookahead){weights + STRIP * panel_bytes, panel_bytes * group / block->groups,
                       divide_up(CACHE_LINE, block->groups)};
}

static void multiply_item(const void *context, int64_t item, Thread thread) {
    (void)thread;
    const Block *block = context;
    const Matrix *matrix = &block->op->matrix;
    const int64_t first_panel = item / block->items_per_strip * STRIP, bytes = panel_bytes(matrix);
    const int64_t first_group = item % block->items_per_strip * GROUPS_PER_ITEM;
    for (int64_t index = first_group; index < min(first_group + GROUPS_PER_ITEM, block->groups); index++) {
        const Group group = group_of(block, index);
        const int panels = panels_at_once(group.rows);
        for (int64_t panel = first_panel; panel < first_panel + STRIP; panel += panels) {
            const char *weights = matrix->data + panel * bytes;
            Pair sums[TILE_ROWS];
            multiply(matrix->dtype, group, weights, bytes, lookahead_of(block, index, weights, bytes), sums);
            for (int p = 0; p < panels; p++) finish_panel(block->op, group, sums + p * group.rows, panel + p);
        }
    }
}

void op_linear(Pool *pool, const void *arguments, int64_t rows) {
    const Linear *op = arguments;
    const int64_t blocks = divide_up(rows, op->workspace_rows);
    for (int64_t index = 0; index < blocks; index++) {
        Block block = {.op = op, .first_row = start_of_part(index, blocks, rows)};
        block.rows = start_of_part(index + 1, blocks, rows) - block.first_row;
        block.groups = divide_up(block.rows, TILE_ROWS);
        block.items_per_strip = divide_up(block.groups, GROUPS_PER_ITEM);
        parallel_for(pool, block.groups, prepare_group, &block);
        parallel_for(pool, count_strips(&op->matrix) * block.items_per_strip, multiply_item, &block);
    }
}
