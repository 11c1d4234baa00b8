// The layout of a quantised matrix, and the values of its codes.
//
// Panels and strips are those of panel.h. A panel is a run of *groups* of inputs, and then its columns' row scales as
// floats, so that it is read in one stream. A group is
//
//     [PANEL] float16 scales, [PANEL] uint16 zero points if the matrix has them, [group_size / CHUNK] chunks of codes.
//
// A chunk is vectors of 16-bit numbers, each number holding several codes. The codes at one position in all of a
// vector's numbers are a *field*, which a shift and a mask take out:
//
// - Integer and fp4 codes: a field is two inputs for LANES columns. Left and right vectors alternate.
// - fp8 codes: a field is one input for the whole panel.
//
// Code 0 pads the inputs to whole groups. layout.py sizes the memory by the same rules.
#pragma once

#include "panel.h"
#include "shorts.h"
#include "tile.h"

enum { CHUNK = 8, LARGEST_GROUP = 128 };  // in inputs

// Runs the statement with CODE as a constant.
#define WITH_CODE(code, ...) \
    switch (code) { \
        case INT4: { const Code CODE = INT4; __VA_ARGS__; break; } \
        case INT8: { const Code CODE = INT8; __VA_ARGS__; break; } \
        case FP4: { const Code CODE = FP4; __VA_ARGS__; break; } \
        default: { const Code CODE = FP8; __VA_ARGS__; break; } \
    }

INLINE bool is_quantised(const Matrix *matrix) { return matrix->encoding.group_size > 0; }
INLINE int bits_of(Code code) { return code == INT4 || code == FP4 ? 4 : 8; }
INLINE int fields_of(Code code) { return 16 / bits_of(code); }
INLINE int64_t chunk_bytes(Code code) { return CHUNK * PANEL * bits_of(code) / 8; }
INLINE int64_t header_bytes(const Encoding *encoding) { return (encoding->has_zeros ? 4 : 2) * sizeof(halves); }
INLINE int64_t count_groups(const Matrix *matrix) { return divide_up(matrix->inputs, matrix->encoding.group_size); }

INLINE int64_t group_bytes(const Encoding *encoding) {
    return header_bytes(encoding) + encoding->group_size / CHUNK * chunk_bytes(encoding->code);
}

INLINE int64_t quantised_panel_bytes(const Matrix *matrix) {
    return count_groups(matrix) * group_bytes(&matrix->encoding) + PANEL * sizeof(float);
}

// Where a code lies among those of its chunk, or of its group.
typedef struct {
    int vector, number, field;
} CodePlace;

INLINE CodePlace place_of_code(Code code, int input, int column) {
    if (code == FP8) return (CodePlace){input / 2, column, input % 2};
    const int pair = input / 2, fields = fields_of(code);
    return (CodePlace){pair / fields * 2 + column / LANES, place_in_shorts(column % LANES, input % 2), pair % fields};
}

// A weight is (level - zero point) * scale * row scale * level_unit. Levels are unsigned integers, except for fp8.
INLINE float level_unit(Code code) { return code == FP4 ? 0.5f : code == FP8 ? 256 : 1; }
INLINE uint32_t default_zero_point(Code code) { return code == INT4 ? 8 : code == INT8 ? 128 : code == FP4 ? 12 : 0; }

// fp4 codes are stored inverted. That gives index 0 the level 0, which the look-up needs for each number's high byte.
INLINE uint8_t stored_code(Code code, uint8_t original) { return code == FP4 ? original ^ 15 : original; }

INLINE shorts integer_levels(Code code, const char *vector, int field) {
    static const uint8_t fp4_levels[16] = {0, 4, 6, 8, 9, 10, 11, 12, 24, 20, 18, 16, 15, 14, 13, 12};
    shorts codes = (shorts)load(vector) >> field * bits_of(code);
    if (field < fields_of(code) - 1) codes &= (uint16_t)((1 << bits_of(code)) - 1);
    return code == FP4 ? looked_up(fp4_levels, codes) : codes;
}

// An fp8 code is a float16 with one bit of exponent less, so moving its bits there gives 1/256 of its value.
INLINE shorts fp8_levels(const char *vector, int field) {
    const shorts in_high_byte = (shorts)load(vector) << 8 * (1 - field);
    return (shorts)((signed_shorts)in_high_byte >> 1) & 0xbf80;
}

INLINE Pair pair_of_float16(const void *from) {
    return (Pair){load_as(FLOAT16, from), load_as(FLOAT16, (const char *)from + sizeof(halves))};
}

INLINE Pair scales_of(const char *group) { return pair_of_float16(group); }

// For the panel's left vector, which is side 0, or its right.
INLINE words zero_points_of(const char *group, int side) {
    halves zeros;
    memcpy(&zeros, group + (2 + side) * sizeof zeros, sizeof zeros);
    return zero_extended(zeros);
}

// Row `id` of the weight.
void dequantise_row(const Matrix *table, int64_t id, float *out);
