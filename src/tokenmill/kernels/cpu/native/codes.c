// Writes a quantised weight into panels, and reads rows back out.
#include "codes.h"

// One column's first `count` codes of a chunk, which lie `stride` apart. It writes the column's numbers in full.
INLINE void pack_chunk(Code code, const uint8_t *codes, int64_t stride, int64_t count, int column, uint16_t *chunk) {
    uint16_t numbers[CHUNK] = {0};             // each at the first input that it holds
    const int spacing = code == FP8 ? 1 : 2;  // of the inputs that share a number
    UNROLLED for (int input = 0; input < CHUNK; input++) {
        const int field = place_of_code(code, input, 0).field;
        const uint8_t stored = input < count ? stored_code(code, codes[input * stride]) : 0;
        numbers[input - field * spacing] |= stored << field * bits_of(code);
    }
    UNROLLED for (int input = 0; input < CHUNK; input++) {
        const CodePlace place = place_of_code(code, input, column);
        if (place_of_code(code, input, 0).field == 0) chunk[place.vector * 2 * LANES + place.number] = numbers[input];
    }
}

// Columns that are padding repeat row 0. Nothing reads their products.
INLINE void pack_group(Code code, const PackCodes *op, const int64_t *outputs, int64_t group, char *to) {
    const Encoding *encoding = &op->matrix.encoding;
    const int64_t groups = count_groups(&op->matrix), output_stride = op->output_stride, stride = op->input_stride;
    float scales[PANEL];
    uint16_t *zeros = (uint16_t *)to + PANEL;
    for (int column = 0; column < PANEL; column++) {
        scales[column] = op->scales[outputs[column] * groups + group];
        if (encoding->has_zeros) zeros[column] = op->zeros[outputs[column] * groups + group];
    }
    for (int side = 0; side < 2; side++) store_as(FLOAT16, to + side * sizeof(halves), load(scales + side * LANES));

    char *chunk = to + header_bytes(encoding);
    for (int64_t input = group * encoding->group_size; input < (group + 1) * encoding->group_size; input += CHUNK) {
        const int64_t count = op->matrix.inputs - input;
        for (int column = 0; column < PANEL; column++) {
            const uint8_t *codes = op->codes + outputs[column] * output_stride + input * stride;
            if (count >= CHUNK) pack_chunk(code, codes, stride, CHUNK, column, (uint16_t *)chunk);  // with no tests
            else pack_chunk(code, codes, stride, count, column, (uint16_t *)chunk);
        }
        chunk += chunk_bytes(code);
    }
}

static void pack_panel(const void *arguments, int64_t panel, Thread thread) {
    (void)thread;
    const PackCodes *op = arguments;
    const Matrix *matrix = &op->matrix;
    int64_t outputs[PANEL];
    for (int column = 0; column < PANEL; column++) outputs[column] = max(output_of(matrix, panel, column), 0);
    char *to = matrix->data + panel * quantised_panel_bytes(matrix);
    for (int64_t group = 0; group < count_groups(matrix); group++, to += group_bytes(&matrix->encoding))
        WITH_CODE(matrix->encoding.code, pack_group(CODE, op, outputs, group, to));
    for (int column = 0; column < PANEL; column++)
        ((float *)to)[column] = op->row_scales[outputs[column]] * level_unit(matrix->encoding.code);
}

void op_pack_codes(Pool *pool, const void *arguments, int64_t rows) {
    (void)rows;
    const PackCodes *op = arguments;
    parallel_for(pool, count_strips(&op->matrix) * STRIP, pack_panel, op);
}

INLINE float at_column(Pair pair, int column) { return (column < LANES ? pair.left : pair.right)[column % LANES]; }

INLINE float level_at(Code code, const char *codes, int input, int column) {
    const CodePlace place = place_of_code(code, input, column);
    const char *vector = codes + place.vector * sizeof(shorts);
    if (code != FP8) return integer_levels(code, vector, place.field)[place.number];
    const shorts levels = fp8_levels(vector, place.field);
    return at_column(pair_of_float16(&levels), column);
}

INLINE void dequantise_column(Code code, const Matrix *table, const char *group, int column, float *out) {
    const Encoding *encoding = &table->encoding;
    const int side = column / LANES, lane = column % LANES;
    const float row_scale = ((const float *)(group + count_groups(table) * group_bytes(encoding)))[column];
    for (int64_t first = 0; first < table->inputs; first += encoding->group_size, group += group_bytes(encoding)) {
        const float scale = at_column(scales_of(group), column) * row_scale;
        const float zero = encoding->has_zeros ? zero_points_of(group, side)[lane] : default_zero_point(code);
        for (int i = 0; i < min(encoding->group_size, table->inputs - first); i++) {
            const int64_t input = encoding->order ? encoding->order[first + i] : first + i;
            out[input] = (level_at(code, group + header_bytes(encoding), i, column) - zero) * scale;
        }
    }
}

void dequantise_row(const Matrix *table, int64_t id, float *out) {
    const char *panel = table->data + id / PANEL * quantised_panel_bytes(table);
    WITH_CODE(table->encoding.code, dequantise_column(CODE, table, panel, id % PANEL, out));
}
