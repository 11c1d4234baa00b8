// Tiles for quantised matrices.
//
// Integer and fp4 codes meet activations that are rounded to int16, with a scale for each group of each row. The sum
// over a group is then exact: 128 * 255 * 32767 is below 2^31. fp8 codes meet floats. Either way, each group's sum is
// scaled and added to the row's in float32.
#include "norm.h"
#include "product.h"

// The `size` normalised inputs that the codes from `first` meet, with zeros past the end of the row.
INLINE void normalize_group(const Matrix *matrix, Norm norm, Moments moments, const float *row, int64_t first,
                            int64_t size, float *out) {
    const int64_t count = min(size, matrix->inputs - first);
    float x[LARGEST_GROUP], gain[LARGEST_GROUP], bias[LARGEST_GROUP];
    if (matrix->encoding.order) {
        for (int64_t i = 0; i < count; i++) {
            const int32_t input = matrix->encoding.order[first + i];
            x[i] = row[input];
            if (norm.gain) gain[i] = norm.gain[input];
            if (norm.bias) bias[i] = norm.bias[input];
        }
        row = x, first = 0;
        if (norm.gain) norm.gain = gain;
        if (norm.bias) norm.bias = bias;
    }
    for (int64_t i = 0; i < size; i += LANES) store(out + i, normalized(&norm, moments, row, first + i, first + count));
}

INLINE Rounding round_group(const Encoding *encoding, const float *x, int16_t *out) {
    const int64_t size = encoding->group_size;
    // Magnitudes are compared as integers, which puts NaN above infinity. The least keeps the inverse finite.
    ints magnitudes = (ints)splat(0x1p-100f);
    for (int64_t i = 0; i < size; i += LANES) magnitudes = larger_ints(magnitudes, (ints)load(x + i) & 0x7fffffff);
    const float largest = ((floats)(largest_int(magnitudes) + (ints){0}))[0], inverse = INT16_MAX / largest;
    words sums = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        const words rounded = (words)(load(x + i) * inverse + 0x1.8p23f) - (words)splat(0x1.8p23f);
        const halves narrow = narrowed(rounded);
        memcpy(out + i, &narrow, sizeof narrow);
        sums += rounded;
    }
    const uint32_t start = -sum_of_words(sums) * (encoding->has_zeros ? 1 : default_zero_point(encoding->code));
    return (Rounding){isfinite(largest) ? largest * (1.0f / INT16_MAX) : NAN, start};
}

// Copies a row's operands into its place in each chunk.
INLINE void interleave(const void *operands, int64_t size, int operand_bytes, char *chunks, int64_t rows, int64_t r) {
    const int bytes = CHUNK * operand_bytes;
    for (int64_t chunk = 0; chunk < size / CHUNK; chunk++)
        memcpy(chunks + (chunk * rows + r) * bytes, (const char *)operands + chunk * bytes, bytes);
}

void arrange_quantised(const Matrix *matrix, const Norm *norm, const float *row, Band band, int64_t r) {
    const Moments moments = moments_of(norm, row, matrix->inputs);
    const int64_t size = matrix->encoding.group_size;
    char *group = band.x;
    for (int64_t first = 0; first < matrix->inputs; first += size) {
        float x[LARGEST_GROUP];
        normalize_group(matrix, *norm, moments, row, first, size, x);
        Rounding *roundings = (Rounding *)group;
        char *chunks = (char *)(roundings + band.rows);
        if (matrix->encoding.code == FP8) {
            roundings[r] = (Rounding){1, 0};
            interleave(x, size, sizeof *x, chunks, band.rows, r);
        } else {
            int16_t rounded[LARGEST_GROUP];
            roundings[r] = round_group(&matrix->encoding, x, rounded);
            interleave(rounded, size, sizeof *rounded, chunks, band.rows, r);
        }
        group = chunks + band.rows * size * operand_bytes(matrix->encoding.code);
    }
}

// One group of a tile: a band's operands, and `panels` panels that lie `panel_bytes` apart.
typedef struct {
    const Rounding *roundings;
    const char *header, *chunks, *end;
    int64_t panel_bytes;
} Group;

typedef struct {
    words left, right;
} IntegerPair;

#define FOR_PANELS(p, panels) UNROLLED for (int p = 0; p < STRIP; p++) if (p < (panels))

// The sum of x * (level - zero point) starts from -sum(x) * zero point, so that levels can be multiplied as they are.
INLINE void start_sums(bool has_zeros, int rows, const Rounding *roundings, const char *header, IntegerPair *sums) {
    FOR_ROWS(r, rows) sums[r].left = sums[r].right = roundings[r].start + (words){0};
    if (!has_zeros) return;
    const words left = zero_points_of(header, 0), right = zero_points_of(header, 1);
    FOR_ROWS(r, rows) sums[r] = (IntegerPair){sums[r].left * left, sums[r].right * right};
}

INLINE void multiply_integer_chunk(Code code, int rows, const int16_t *x, const char *chunk, IntegerPair *sums) {
    UNROLLED for (int input = 0; input < CHUNK; input += 2) {
        const CodePlace place = place_of_code(code, input, 0);
        const char *vectors = chunk + place.vector * sizeof(shorts);
        const shorts left = integer_levels(code, vectors, place.field);
        const shorts right = integer_levels(code, vectors + sizeof(shorts), place.field);
        FOR_ROWS(r, rows) {
            sums[r].left = add_pair_products(sums[r].left, x + r * CHUNK + input, left);
            sums[r].right = add_pair_products(sums[r].right, x + r * CHUNK + input, right);
            IN_REGISTER(sums[r].left);
            IN_REGISTER(sums[r].right);
        }
    }
}

INLINE void add_scaled(Pair *total, Pair sums, Pair scales) {
    total->left = multiply_add(sums.left, scales.left, total->left);
    total->right = multiply_add(sums.right, scales.right, total->right);
}

INLINE void multiply_integer_group(Code code, bool has_zeros, int rows, int panels, Group group, Pair *totals) {
    IntegerPair sums[TILE_ROWS];
    FOR_PANELS(p, panels)
        start_sums(has_zeros, rows, group.roundings, group.header + p * group.panel_bytes, sums + p * rows);
    const int16_t *x = (const int16_t *)(group.roundings + rows);
    const char *chunk = group.chunks;
    do {
        FOR_PANELS(p, panels) multiply_integer_chunk(code, rows, x, chunk + p * group.panel_bytes, sums + p * rows);
        x += rows * CHUNK;
        chunk += chunk_bytes(code);
    } while (chunk < group.end);
    FOR_PANELS(p, panels) {
        const Pair scales = scales_of(group.header + p * group.panel_bytes);
        FOR_ROWS(r, rows) {
            const floats left = __builtin_convertvector((ints)sums[p * rows + r].left, floats);
            const floats right = __builtin_convertvector((ints)sums[p * rows + r].right, floats);
            const float x_scale = group.roundings[r].scale;
            add_scaled(&totals[p * rows + r], (Pair){left * x_scale, right * x_scale}, scales);
        }
    }
}

INLINE void multiply_fp8_group(int rows, int panels, Group group, Pair *totals) {
    Pair sums[TILE_ROWS];
    FOR_ROWS(i, panels * rows) sums[i] = (Pair){{0}, {0}};
    const float *x = (const float *)(group.roundings + rows);
    for (const char *chunk = group.chunks; chunk < group.end; chunk += chunk_bytes(FP8), x += rows * CHUNK) {
        // Through memory, from which a processor may widen float16 twice as fast as from a register.
        shorts levels[CHUNK][STRIP];
        UNROLLED for (int input = 0; input < CHUNK; input++) {
            const CodePlace place = place_of_code(FP8, input, 0);
            const char *vector = chunk + place.vector * sizeof(shorts);
            FOR_PANELS(p, panels) levels[input][p] = fp8_levels(vector + p * group.panel_bytes, place.field);
        }
        PARTLY_UNROLLED for (int input = 0; input < CHUNK; input++)
            FOR_PANELS(p, panels) {
                const Pair weights = pair_of_float16(&levels[input][p]);
                FOR_ROWS(r, rows) add_products(&sums[p * rows + r], x[r * CHUNK + input], weights);
            }
    }
    FOR_PANELS(p, panels) {
        const Pair scales = scales_of(group.header + p * group.panel_bytes);
        FOR_ROWS(r, rows) add_scaled(&totals[p * rows + r], sums[p * rows + r], scales);
    }
}

INLINE void multiply_tile(Code code, int rows, int panels, const Matrix *matrix, const char *x, const char *weights,
                          Lookahead ahead, Pair *restrict totals) {
    const Encoding encoding = matrix->encoding;
    const int64_t panel_bytes = quantised_panel_bytes(matrix), bytes = group_bytes(&encoding);
    const int64_t wanted_bytes = divide_up(bytes * ahead.step, CACHE_LINE);
    const char *row_scales = weights + panel_bytes - sizeof(Pair);
    FOR_PANELS(p, panels) prefetch(row_scales, p * panel_bytes + sizeof(floats));
    FOR_ROWS(i, panels * rows) totals[i] = (Pair){{0}, {0}};
    for (const char *header = weights; header < row_scales; header += bytes, ahead.offset += wanted_bytes) {
        for (int64_t line = 0; line < wanted_bytes; line += CACHE_LINE)
            FOR_PANELS(p, panels) prefetch(ahead.panels, p * panel_bytes + ahead.offset + line);

        const char *chunks = header + header_bytes(&encoding);
        const Group group = {(const Rounding *)x, header, chunks, header + bytes, panel_bytes};
        if (code == FP8) multiply_fp8_group(rows, panels, group, totals);
        else multiply_integer_group(code, code != FP4 && encoding.has_zeros, rows, panels, group, totals);
        x += rows * (sizeof(Rounding) + encoding.group_size * operand_bytes(code));
    }
    FOR_ROWS(i, panels * rows) {
        totals[i].left *= load(row_scales + i / rows * panel_bytes);
        totals[i].right *= load(row_scales + i / rows * panel_bytes + sizeof(floats));
    }
}

void multiply_quantised(const Matrix *matrix, Band band, const char *weights, const Lookahead *ahead, Pair *out) {
    WITH_CODE(matrix->encoding.code, WITH_ROWS(band.rows, {
        if ((int)ROWS <= QUANTISED_TILE_ROWS)
            multiply_tile(CODE, ROWS, panels_at_once(ROWS), matrix, band.x, weights, *ahead, out);
    }));
}
