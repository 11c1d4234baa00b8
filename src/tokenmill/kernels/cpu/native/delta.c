// Gated DeltaNet: the convolution, the delta rule and the gated norm. An item is one value head of one sequence.
//
// The rule never mixes the columns of a head's matrix, so it lies in *strips* as wide as a Pair, [key size][width],
// of which the last may be narrower. A strip stays in the first-level cache for a *run* of tokens, and each of them
// makes one pass over it. A token's arithmetic is the same wherever its run or its step begins.
#include "elementary.h"
#include "norm.h"
#include "tile.h"

enum { MAX_SIZE = 128, MAX_TAPS = 4, WIDTH = 2 * LANES, RUN = 16 };
enum { QUERY, KEY, VALUE, PARTS };

static const float LENGTH_EPS = 1e-6f;  // reference/delta.py's

typedef struct {
    float parts[PARTS][MAX_SIZE];  // convolved, and zero to the end of a vector; the result replaces the value
    float decay, strength;
} Token;

// Lies in a thread's scratch.
typedef struct {
    float matrix[MAX_SIZE * MAX_SIZE];                      // the state after a token that writes no slot
    float inputs[(MAX_TAPS - 1 + RUN) * PARTS * MAX_SIZE];  // rows of head_channels: a tail, and then the run's
    Token tokens[RUN];
    int64_t head, first_token, count;
} Item;

_Static_assert(sizeof(Item) <= SCRATCH_BYTES, "an item must fit in a thread's scratch");

INLINE int64_t head_channels(const Recur *op) { return 2 * op->key_size + op->value_size; }
INLINE int64_t tail_size(const Recur *op) { return (op->taps - 1) * head_channels(op); }

INLINE int64_t all_channels(const Recur *op) {
    return 2 * op->num_key_heads * op->key_size + op->num_value_heads * op->value_size;
}

INLINE const float *row_of(const Recur *op, int64_t token) {
    return op->qkvz + token * (all_channels(op) + op->num_value_heads * op->value_size);
}

INLINE float *matrix_at(const Recur *op, int64_t slot, int64_t head) {
    return op->matrices + (slot * op->num_value_heads + head) * op->key_size * op->value_size;
}

INLINE float *tail_at(const Recur *op, int64_t slot, int64_t head) {
    return op->tails + (slot * op->num_value_heads + head) * tail_size(op);
}

// In a row of qkvz, or of the convolution.
static int64_t first_column(const Recur *op, int part, int64_t head) {
    const int64_t key_head = head / (op->num_value_heads / op->num_key_heads);
    return part * op->num_key_heads * op->key_size + (part == VALUE ? head * op->value_size : key_head * op->key_size);
}

// Adds one part of the token's row to the inputs, and convolves it with those before it.
static void convolve(const Recur *op, Item *item, int64_t t, int part) {
    const int64_t size = part == VALUE ? op->value_size : op->key_size, column = first_column(op, part, item->head);
    const int64_t input_stride = head_channels(op), tap_stride = all_channels(op), taps = op->taps;
    const float *weights = op->convolution + column;
    float *inputs = item->inputs + t * input_stride + part * op->key_size, *out = item->tokens[t].parts[part];
    memcpy(inputs + tail_size(op), row_of(op, item->first_token + t) + column, size * sizeof(float));
    floats squares = {0};
    for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
        floats x = {0};
        for (int64_t tap = 0; tap < taps; tap++)
            x = multiply_add(load_first(inputs + tap * input_stride + i, left),
                             load_first(weights + tap * tap_stride + i, left), x);
        x = activate(SILU, x);
        squares = multiply_add(x, x, squares);
        store(out + i, x);
    }
    if (part == VALUE) return;
    const float scale = 1 / sqrtf((sum_of_lanes(squares) + LENGTH_EPS) * (part == QUERY ? size : 1));
    for (int64_t i = 0; i < size; i += LANES) store(out + i, load(out + i) * scale);
}

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

static void prepare_token(const Recur *op, Item *item, int64_t t) {
    const int64_t head = item->head, slot = op->writes[item->first_token + t];
    const float *steps = op->steps + (item->first_token + t) * 2 * op->num_value_heads + head;
    item->tokens[t].strength = sigmoid(splat(steps[0]))[0];
    item->tokens[t].decay = expf(-op->decay_rates[head] * softplus(steps[op->num_value_heads] + op->step_bias[head]));
    for (int part = 0; part < PARTS; part++) convolve(op, item, t, part);
    if (slot >= 0)
        memcpy(tail_at(op, slot, head), item->inputs + (t + 1) * head_channels(op), tail_size(op) * sizeof(float));
}

INLINE Pair load_pair(const float *from, int64_t width) {
    return (Pair){load_first(from, width), load_first(from + LANES, width - LANES)};
}

INLINE void store_pair(float *to, Pair pair, int64_t width) {
    store_first(to, pair.left, width);
    store_first(to + LANES, pair.right, width - LANES);
}

// Where the token leaves the matrix, and the next one finds it.
INLINE float *matrix_after(const Recur *op, Item *item, int64_t t) {
    const int64_t slot = op->writes[item->first_token + t];
    return slot < 0 ? item->matrix : matrix_at(op, slot, item->head);
}

// A pass decays the strip, writes to it, reads it with the token's query, and reads it with the next token's key.
// Only the run's first key needs a pass of its own, which takes the same terms in the same order.
INLINE void advance_strip(const Recur *op, Item *item, const float *matrix, int64_t column, int64_t width) {
    const int64_t depth = op->key_size;
    const float *from = matrix + column * depth;
    Pair held = {{0}, {0}};  // for the token's key, before the decay
    for (int64_t k = 0; k < depth; k++)
        add_products(&held, item->tokens[0].parts[KEY][k], load_pair(from + k * width, width));
    for (int64_t t = 0; t < item->count; t++) {
        Token *token = &item->tokens[t];
        const float *next_key = item->tokens[min(t + 1, item->count - 1)].parts[KEY];
        const float decay = token->decay;
        const Pair value = load_pair(token->parts[VALUE] + column, width);
        const Pair change = {(value.left - held.left * decay) * token->strength,
                             (value.right - held.right * decay) * token->strength};
        float *to = matrix_after(op, item, t) + column * depth;
        Pair result = held = (Pair){{0}, {0}};
        PARTLY_UNROLLED for (int64_t k = 0; k < depth; k++) {
            // The next strip, or the next head's first: a decoding sequence finds them in memory.
            UNROLLED for (int byte = 0; byte < (int)sizeof(Pair); byte += CACHE_LINE)
                prefetch(from, (depth + k) * sizeof(Pair) + byte);
            Pair row = load_pair(from + k * width, width);
            row.left *= decay, row.right *= decay;
            add_products(&row, token->parts[KEY][k], change);
            store_pair(to + k * width, row, width);
            add_products(&result, token->parts[QUERY][k], row);
            add_products(&held, next_key[k], row);
        }
        store_pair(token->parts[VALUE] + column, result, width);
        from = to;
    }
}

static void finish_token(const Recur *op, const Item *item, int64_t t) {
    const int64_t size = op->value_size, token = item->first_token + t;
    const float *result = item->tokens[t].parts[VALUE];
    const float *gates = row_of(op, token) + all_channels(op) + item->head * size;
    float *out = op->out + (token * op->num_value_heads + item->head) * size;
    const Moments moments = moments_of(&op->norm, result, size);
    for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
        const floats gate = activate(SILU, load_first(gates + i, left));
        store_first(out + i, normalized(&op->norm, moments, result, i, size) * gate, left);
    }
}

static void recur_head(const void *arguments, int64_t number, Thread thread) {
    const Recur *op = arguments;
    Item *item = thread.scratch;
    const int64_t sequence = number / op->num_value_heads, head = item->head = number % op->num_value_heads;
    const int64_t start = op->query_starts[sequence], end = op->query_starts[sequence + 1], slot = op->reads[sequence];
    if (start == end) return;
    const size_t tail_bytes = tail_size(op) * sizeof(float);
    const float *matrix = slot < 0 ? item->matrix : matrix_at(op, slot, head);
    if (slot < 0) {
        memset(item->matrix, 0, op->key_size * op->value_size * sizeof(float));
        memset(item->inputs, 0, tail_bytes);
    } else {
        memcpy(item->inputs, tail_at(op, slot, head), tail_bytes);
    }
    for (item->first_token = start; item->first_token < end; item->first_token += RUN) {
        item->count = min(end - item->first_token, RUN);
        for (int64_t t = 0; t < item->count; t++) prepare_token(op, item, t);
        for (int64_t column = 0, left = op->value_size; left > 0; column += WIDTH, left -= WIDTH)
            if (left >= WIDTH) advance_strip(op, item, matrix, column, WIDTH);
            else advance_strip(op, item, matrix, column, left);
        for (int64_t t = 0; t < item->count; t++) finish_token(op, item, t);
        matrix = matrix_after(op, item, item->count - 1);
        memmove(item->inputs, item->inputs + item->count * head_channels(op), tail_bytes);
    }
}

void op_recur(Pool *pool, const void *arguments, int64_t rows) {
    const Recur *op = arguments;
    int64_t sequences = 0;
    while (sequences < op->num_sequences && op->query_starts[sequences] < rows) sequences++;
    parallel_for(pool, sequences * op->num_value_heads, recur_head, op);
}
