// Tiles for quantised matrices.
//
// Integer and fp4 codes meet activations that are rounded to int16, with a scale for each group of each row. The sum
// over a group is then exact: 128 * 255 * 32767 is below 2^31. fp8 codes meet floats. Either way, each group's sum is
// scaled and added to the row's in float32.
#include "norm.h"
#include "product.h"

typedef struct {
    words left, right;  // integers, or for fp8 the bits of floats
} GroupSums;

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

INLINE Rounding round_group(const float *x, int64_t size, int16_t *out) {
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
    return (Rounding){isfinite(largest) ? largest * (1.0f / INT16_MAX) : NAN, -sum_of_words(sums)};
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
            roundings[r] = round_group(x, size, rounded);
            interleave(rounded, size, sizeof *rounded, chunks, band.rows, r);
        }
        group = chunks + band.rows * size * operand_bytes(matrix->encoding.code);
    }
}

// The sum of x * (level - zero point) starts from -sum(x) * zero point, so that levels can be multiplied as they are.
INLINE void start_group(Code code, bool has_zeros, int rows, const Rounding *roundings, const char *group,
                        GroupSums *sums) {
    const words left = zero_points_of(code, has_zeros, group, 0), right = zero_points_of(code, has_zeros, group, 1);
    FOR_ROWS(r, rows) sums[r] = (GroupSums){left * roundings[r].minus_sum, right * roundings[r].minus_sum};
}

INLINE void multiply_integer_chunk(Code code, int rows, const int16_t *x, const char *chunk, GroupSums *sums) {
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

INLINE void multiply_fp8_chunk(int rows, const float *x, const char *chunk, GroupSums *sums) {
    _Pragma("GCC unroll 1") for (int first = 0; first < CHUNK; first += 2, chunk += sizeof(shorts)) {
        UNROLLED for (int field = 0; field < 2; field++) {
            const Pair levels = fp8_levels(chunk, field);
            FOR_ROWS(r, rows) {
                Pair sum = {(floats)sums[r].left, (floats)sums[r].right};
                add_products(&sum, x[r * CHUNK + first + field], levels);
                sums[r] = (GroupSums){(words)sum.left, (words)sum.right};
            }
        }
    }
}

INLINE floats add_scaled(Code code, words sum, floats scales, float x_scale, floats total) {
    if (code == FP8) return multiply_add((floats)sum, scales, total);
    return multiply_add(__builtin_convertvector((ints)sum, floats) * x_scale, scales, total);
}

INLINE void end_group(Code code, int rows, const Rounding *roundings, const char *group, const GroupSums *sums,
                      Pair *totals) {
    const floats left = scales_of(group, 0), right = scales_of(group, 1);
    FOR_ROWS(r, rows) {
        const float x_scale = roundings[r].scale;
        totals[r].left = add_scaled(code, sums[r].left, left, x_scale, totals[r].left);
        totals[r].right = add_scaled(code, sums[r].right, right, x_scale, totals[r].right);
    }
}

#define FOR_PANELS(p, panels) UNROLLED for (int p = 0; p < STRIP; p++) if (p < (panels))

INLINE void multiply_tile(Code code, int rows, int panels, const Matrix *matrix, const char *x, const char *weights,
                          Lookahead ahead, Pair *totals) {
    const bool has_zeros = (code == INT4 || code == INT8) && matrix->encoding.has_zeros;
    const int64_t panel_bytes = quantised_panel_bytes(matrix), bytes = group_bytes(&matrix->encoding);
    const int64_t header = header_bytes(&matrix->encoding), wanted_bytes = divide_up(bytes * ahead.step, CACHE_LINE);
    const char *row_scales = weights + panel_bytes - sizeof(Pair);
    FOR_ROWS(i, panels * rows) totals[i] = (Pair){{0}, {0}};
    for (const char *group = weights; group < row_scales; group += bytes, ahead.offset += wanted_bytes) {
        const char *wanted = wanted_panels(ahead, panels, panel_bytes) + ahead.offset;
        for (int64_t line = 0; line < wanted_bytes; line += CACHE_LINE)
            FOR_PANELS(p, panels) prefetch(wanted, p * panel_bytes + line);

        const Rounding *roundings = (const Rounding *)x;
        x += rows * sizeof(Rounding);
        GroupSums sums[TILE_ROWS];
        FOR_PANELS(p, panels) start_group(code, has_zeros, rows, roundings, group + p * panel_bytes, sums + p * rows);
        const char *chunk = group + header;
        do {
            FOR_PANELS(p, panels) {
                if (code == FP8) multiply_fp8_chunk(rows, (const float *)x, chunk + p * panel_bytes, sums + p * rows);
                else multiply_integer_chunk(code, rows, (const int16_t *)x, chunk + p * panel_bytes, sums + p * rows);
            }
            x += rows * CHUNK * operand_bytes(code);
        } while ((chunk += chunk_bytes(code)) < group + bytes);
        FOR_PANELS(p, panels) end_group(code, rows, roundings, group + p * panel_bytes, sums + p * rows, totals + p * rows);
    }
    FOR_ROWS(i, panels * rows) {
        totals[i].left *= load(row_scales + i / rows * panel_bytes);
        totals[i].right *= load(row_scales + i / rows * panel_bytes + sizeof(floats));
    }
}

void multiply_quantised(const Matrix *matrix, Band band, const char *weights, Lookahead ahead, Pair *out) {
    WITH_CODE(matrix->encoding.code,
              WITH_ROWS(band.rows, multiply_tile(CODE, ROWS, panels_at_once(ROWS), matrix, band.x, weights, ahead, out)));
}
