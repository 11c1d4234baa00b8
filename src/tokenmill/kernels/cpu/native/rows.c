// The small operations that work on whole rows.
#include "elementary.h"
#include "norm.h"

void op_fill_pending(Pool *pool, const void *arguments, int64_t rows) {
    (void)pool;
    const FillPending *op = arguments;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t draw = -1 - (int64_t)op->token_ids[row];
        if (draw >= 0) op->token_ids[row] = draw < op->num_drawn ? max(op->drawn[draw], 0) : 0;
    }
}

static void take_row(const void *arguments, int64_t row, Thread thread) {
    (void)thread;
    const TakeRows *op = arguments;
    const int64_t index = op->indices[row];
    if (index < 0 || index >= op->x_rows) return;  // padding, left by a larger step
    memcpy(op->out + row * op->size, op->x + index * op->size, op->size * sizeof(float));
}

void op_take_rows(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, take_row, arguments); }

static void mask_row(const void *arguments, int64_t row, Thread thread) {
    (void)thread;
    const Mask *op = arguments;
    if (op->places[row] < 0) return;
    const uint32_t *mask = op->masks + op->places[row] * ((op->vocab_size + 31) / 32);
    float *logits = op->logits + row * op->vocab_size;
    for (int64_t first = 0; first < op->vocab_size; first += 32) {
        const uint32_t allowed = mask[first / 32];
        const int count = allowed == UINT32_MAX ? 0 : min(32, op->vocab_size - first);
        for (int bit = 0; bit < count; bit++)
            logits[first + bit] = allowed >> bit & 1 ? logits[first + bit] : -__builtin_inff();
    }
}

void op_mask(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, mask_row, arguments); }

static void add_row(const void *arguments, int64_t row, Thread thread) {
    (void)thread;
    const Add *op = arguments;
    float *x = op->x + row * op->size;
    const float *y = op->y + row * op->size;
    for (int64_t i = 0, left = op->size; left > 0; i += LANES, left -= LANES)
        store_first(x + i, load_first(x + i, left) + load_first(y + i, left), left);
}

void op_add(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, add_row, arguments); }

static void scale_row(const void *arguments, int64_t row, Thread thread) {
    (void)thread;
    const Scale *op = arguments;
    const float cap = op->soft_cap, factor = cap ? op->factor / op->soft_cap : op->factor;
    float *x = op->x + row * op->size;
    for (int64_t i = 0, left = op->size; left > 0; i += LANES, left -= LANES) {
        const floats scaled = load_first(x + i, left) * factor;
        store_first(x + i, cap ? hyperbolic_tangent(scaled) * cap : scaled, left);
    }
}

void op_scale(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, scale_row, arguments); }

static void multiply_row(const void *arguments, int64_t row, Thread thread) {
    (void)thread;
    const Multiply *op = arguments;
    float *x = op->x + row * op->size;
    const float *y = op->y + row * op->y_size + op->first_column;
    const floats only = op->sigmoid ? sigmoid(splat(*y)) : splat(*y);
    for (int64_t i = 0, left = op->size; left > 0; i += LANES, left -= LANES) {
        floats factors = only;
        if (op->num_columns > 1) factors = op->sigmoid ? sigmoid(load_first(y + i, left)) : load_first(y + i, left);
        store_first(x + i, load_first(x + i, left) * factors, left);
    }
}

void op_multiply(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, multiply_row, arguments); }

static void normalize_run(const void *arguments, int64_t run, Thread thread) {
    (void)thread;
    const Normalize *op = arguments;
    const float *x = op->x + run * op->size, factor = op->factor;
    float *out = op->out + run * op->size;
    const Moments moments = moments_of(&op->norm, x, op->size);
    for (int64_t i = 0, left = op->size; left > 0; i += LANES, left -= LANES) {
        const floats y = normalized(&op->norm, moments, x, i, op->size);
        store_first(out + i, op->accumulate ? (y + load_first(out + i, left)) * factor : y, left);
    }
}

void op_normalize(Pool *pool, const void *arguments, int64_t rows) {
    parallel_for(pool, rows * ((const Normalize *)arguments)->runs, normalize_run, arguments);
}
