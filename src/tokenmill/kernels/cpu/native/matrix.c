// Writes a checkpoint's weight into panels, and reads rows back out.
#include "adapters.h"
#include "codes.h"

enum { INPUTS_AT_ONCE = 128 };  // so that the part of the panel being filled stays in the first-level cache

INLINE void pack_column(DType from, DType to, const Pack *op, int64_t panel, int column, int64_t first, int64_t end) {
    const int64_t output = output_of(&op->matrix, panel, column), inputs = op->matrix.inputs;
    const int64_t stride = op->input_stride;
    const char *row = op->weight + max(output, 0) * op->output_stride * size_of(from);
    char *data = op->matrix.data + panel * panel_bytes(&op->matrix);
    for (int64_t input = first; input < end; input += LANES) {
        const char *source = row + input * stride * size_of(from);
        const int64_t count = output < 0 ? 0 : inputs - input;
        char numbers[sizeof(floats)];
        if (from == to && stride == 1 && count >= LANES) memcpy(numbers, source, LANES * size_of(to));
        else store_as(to, numbers, gather(from, source, stride, count));
        char *place = data + place_in_panel(to, input, column) * size_of(to);
        UNROLLED for (int i = 0; i < LANES; i++)
            memcpy(place + place_in_panel(to, i, 0) * size_of(to), numbers + i * size_of(to), size_of(to));
    }
}

INLINE void pack_panel_from(DType from, const Pack *op, int64_t panel) {
    const int64_t inputs = op->matrix.inputs;
    for (int64_t first = 0; first < inputs; first += INPUTS_AT_ONCE)
        for (int column = 0; column < PANEL; column++)
            WITH_DTYPE(op->matrix.dtype,
                       pack_column(from, DTYPE, op, panel, column, first, min(first + INPUTS_AT_ONCE, inputs)));
}

static void pack_panel(const void *arguments, int64_t panel, Thread thread) {
    (void)thread;
    const Pack *op = arguments;
    WITH_DTYPE(op->weight_dtype, pack_panel_from(DTYPE, op, panel));
}

void op_pack(Pool *pool, const void *arguments, int64_t rows) {
    (void)rows;
    const Pack *op = arguments;
    parallel_for(pool, count_strips(&op->matrix) * STRIP, pack_panel, op);
}

INLINE void unpack_row(DType dtype, const Matrix *table, int64_t id, float *out) {
    const char *data = table->data + id / PANEL * panel_bytes(table);
    const int64_t size = size_of(dtype);
    for (int64_t input = 0; input < table->inputs; input += LANES) {
        char numbers[sizeof(floats)];
        for (int i = 0; i < LANES; i++)
            memcpy(numbers + i * size, data + place_in_panel(dtype, input + i, id % PANEL) * size, size);
        store_first(out + input, load_as(dtype, numbers), table->inputs - input);
    }
}

static void embed_row(const void *arguments, int64_t row, Thread thread) {
    const Embed *op = arguments;
    const int64_t id = min(max(op->ids[row], 0), op->table.width - 1);  // a wrong id must not read stray memory
    float *out = op->out + row * op->table.inputs;
    if (is_quantised(&op->table)) dequantise_row(&op->table, id, out);
    else WITH_DTYPE(op->table.dtype, unpack_row(DTYPE, &op->table, id, out));
    adapt_embedding(&op->adapters, row, id, out, thread);
}

void op_embed(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, embed_row, arguments); }
