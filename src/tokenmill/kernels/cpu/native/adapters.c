// Computes changes with the dense tiles: `down` shrinks a band of inputs to a band of ranks, which `up` expands.
#include "adapters.h"

#include "product.h"

INLINE const int32_t *rank_bounds_of(const Adapters *adapters, int64_t slot) {
    return adapters->rank_bounds + slot * (adapters->num_parts + 1);
}

INLINE Matrix down_of(const Adapters *adapters, int64_t slot) {
    return (Matrix){.data = adapters->down + slot * adapters->down_bytes,
                    .dtype = adapters->dtype,
                    .width = rank_bounds_of(adapters, slot)[adapters->num_parts],
                    .inputs = adapters->inputs};
}

// Multiplies the panels that one tile takes from `column` on, into sums[panels][rows]. Returns how many they are.
INLINE int multiply_from(const Matrix *factor, int64_t column, Band band, Pair *sums) {
    const int panels = factor->width - column > (STRIP - 1) * PANEL ? panels_at_once(band.rows) : 1;
    const char *weights = factor->data + column / PANEL * panel_bytes(factor);
    const Lookahead ahead = just_ahead(weights, panels);
    multiply_dense(factor, band, weights, panels, &ahead, sums);
    return panels;
}

static void shrink(const Matrix *down, Band inputs, Band ranks) {
    for (int64_t rank = 0; rank < down->width;) {
        Pair sums[TILE_ROWS];
        const int panels = multiply_from(down, rank, inputs, sums);
        for (const Pair *sum = sums; sum < sums + panels * ranks.rows; rank += PANEL)
            for (int64_t r = 0; r < ranks.rows; r++, sum++) {
                store_in_band(down->dtype, ranks, r, rank, sum->left);
                store_in_band(down->dtype, ranks, r, rank + LANES, sum->right);
            }
    }
}

// Row r goes to changes[r], from `first_output` on. A part of rank 0 gives zeros.
static void expand_part(const Matrix *up, Band ranks, float *const *changes, int64_t first_output) {
    const int64_t width = up->width;
    for (int64_t column = 0; column < width;) {
        Pair sums[TILE_ROWS];
        const int panels = multiply_from(up, column, ranks, sums);
        for (const Pair *sum = sums; sum < sums + panels * ranks.rows; column += PANEL)
            for (int64_t r = 0; r < ranks.rows; r++, sum++) {
                float *change = changes[r] + first_output + column;
                store_first(change, sum->left, width - column);
                store_first(change + LANES, sum->right, width - column - LANES);
            }
    }
}

static void expand(const Adapters *adapters, int64_t slot, Band ranks, float *const *changes) {
    const int32_t *rank_bounds = rank_bounds_of(adapters, slot), *part_bounds = adapters->part_bounds;
    Matrix up = {.data = adapters->up + slot * adapters->up_bytes, .dtype = adapters->dtype};
    for (int64_t part = 0; part < adapters->num_parts; part++) {
        up.width = part_bounds[part + 1] - part_bounds[part];
        up.inputs = rank_bounds[part + 1] - rank_bounds[part];
        expand_part(&up, ranks, changes, part_bounds[part]);
        ranks.x += ranks.rows * dense_row_bytes(up.dtype, up.inputs);
        up.data += count_strips(&up) * STRIP * panel_bytes(&up);
    }
}

INLINE char *workspace_of(const Adapters *adapters, Thread thread) {
    return adapters->workspace + thread.index * adapters->workspace_bytes;
}

void compute_changes(const Linear *op, int64_t run, int64_t first_row, int64_t rows, Thread thread) {
    const Adapters *adapters = &op->adapters;
    int64_t tokens[RUN], count = 0;
    for (int place = 0; place < RUN; place++) {
        const int64_t token = adapters->tile_tokens[run * RUN + place];
        if (token >= first_row && token < first_row + rows) tokens[count++] = token;
    }
    const int64_t slot = count > 0 ? slot_of(adapters, tokens[0]) : -1;
    if (slot < 0) return;

    const Matrix down = down_of(adapters, slot);
    const int64_t bands = divide_up(count, TILE_ROWS);
    for (int64_t index = 0; index < bands; index++) {
        const int64_t first = start_of_part(index, bands, count);
        const Band inputs = {start_of_part(index + 1, bands, count) - first, workspace_of(adapters, thread)};
        const Band ranks = {inputs.rows, inputs.x + inputs.rows * dense_row_bytes(down.dtype, down.inputs)};
        float *changes[TILE_ROWS];
        for (int64_t r = 0; r < inputs.rows; r++) {
            arrange_dense(&down, &op->norm, op->x + tokens[first + r] * down.inputs, inputs, r);
            changes[r] = adapters->changes + (tokens[first + r] - first_row) * adapters->change_stride;
        }
        shrink(&down, inputs, ranks);
        expand(adapters, slot, ranks, changes);
    }
}

void adapt_embedding(const Adapters *adapters, int64_t token, int64_t id, float *embedding, Thread thread) {
    const int64_t slot = slot_of(adapters, token), size = adapters->outputs;
    if (slot < 0) return;

    // The input is one-hot, so shrinking it picks one weight from each row of `down`.
    const Matrix down = down_of(adapters, slot);
    const Band ranks = {1, workspace_of(adapters, thread)};
    const int64_t stride = place_in_panel(down.dtype, 0, 1);
    for (int64_t rank = 0; rank < down.width; rank += LANES) {
        const char *panel = down.data + rank / PANEL * panel_bytes(&down);
        const char *weights = panel + place_in_panel(down.dtype, id, rank % PANEL) * size_of(down.dtype);
        store_in_band(down.dtype, ranks, 0, rank, gather(down.dtype, weights, stride, LANES));
    }
    float *change = adapters->changes + thread.index * adapters->change_stride;
    expand(adapters, slot, ranks, &change);
    const Adaptation adaptation = adaptation_of(adapters, token, thread.index);
    for (int64_t i = 0; i < size; i += LANES) {
        const floats plain = load_first(embedding + i, size - i);
        store_first(embedding + i, adapted(adaptation, (Outputs){i, size - i}, plain), size - i);
    }
}
