// The draw of reference/sampling.py, without its sort.
//
// min_p and top_k each set a floor under the scaled logits. top_p needs no floor of its own: the token that wins the
// noisy race among those above the floor is the draw if it lies in the nucleus. If not, no less likely token does
// either, so the floor rises above it and the race is run again with the same noise.
#include "elementary.h"
#include "logits.h"

enum { NO_TOKEN = -1 };

typedef struct {
    float *scaled;   // (logit - top) / temperature, padded with -inf
    float *weights;  // their exponentials
    int32_t size;    // with the padding
    int32_t likeliest;
    uint32_t inner_key, outer_key;  // of the noise
} Row;

// The lowest id among equals, or NO_TOKEN.
static int32_t find_likeliest(const float *logits, int64_t size) {
    floats tops = splat(-INFINITY);
    ints invalid = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        const floats v = load_logits(logits, i, size);
        tops = larger(v, tops);
        invalid |= v != v;
    }
    const float top = largest_lane(tops);
    if (any_lane(invalid) || isinf(top)) return NO_TOKEN;
    int32_t id = 0;
    while (!any_lane(load_logits(logits, id, size) == top)) id += LANES;
    while (logits[id] != top) id++;
    return id;
}

// MurmurHash3's finaliser.
INLINE words mix(words x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

static uint32_t mix_one(uint32_t x) { return mix(x + (words){0})[0]; }

// For the LANES tokens from `id`.
INLINE floats uniform_noise(const Row *row, int32_t id) {
    const words bits = mix(mix((words)(lane_numbers() + id) ^ row->inner_key) + row->outer_key);
    return (__builtin_convertvector(bits, floats) + 0.5f) * 0x1p-32f;
}

static float noisy_score(const Row *row, int32_t id, float uniform) {
    return row->scaled[id] - logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f)));
}

// Gumbel noise is less than -log(uniform), so a token can beat the best score only if uniform < weight / exp(best).
// Few pass that test, and only they cost two logarithms.
static int32_t race(const Row *row, float floor) {
    const float margin = 1.001f;  // for rounding
    int32_t winner = row->likeliest;
    float best = noisy_score(row, winner, uniform_noise(row, winner)[0]), bound = margin * expf(-best);
    for (int32_t first = 0; first < row->size; first += LANES) {
        const ints allowed = load(row->scaled + first) >= floor;
        if (!any_lane(allowed)) continue;
        const floats uniform = uniform_noise(row, first);
        const ints hopeful = allowed & (uniform < load(row->weights + first) * bound);
        if (!any_lane(hopeful)) continue;
        for (int32_t lane = 0, id = first; lane < LANES; lane++, id++) {
            const float score = hopeful[lane] ? noisy_score(row, id, uniform[lane]) : -INFINITY;
            if (score > best || (score == best && id < winner)) {
                best = score;
                winner = id;
            }
        }
        bound = margin * expf(-best);
    }
    return winner;
}

static int32_t count_from(const Row *row, float floor) {
    ints counts = {0};
    for (int32_t i = 0; i < row->size; i += LANES) counts -= load(row->scaled + i) >= floor;
    int32_t count = 0;
    for (int lane = 0; lane < LANES; lane++) count += counts[lane];
    return count;
}

static double weight_from(const Row *row, float floor) {
    double total = 0;
    for (int32_t first = 0; first < row->size; first += SUMMED_RUN) {
        floats sums = {0};
        for (int32_t i = first; i < min(first + SUMMED_RUN, row->size); i += LANES)
            sums += where(load(row->scaled + i) >= floor, load(row->weights + i), splat(0));
        total += sum_of_lanes(sums);
    }
    return total;
}

// A floor that keeps the k likeliest tokens and their equals. It bisects the bits of a float, which order its size.
static float top_k_floor(const Row *row, int32_t k) {
    union { uint32_t bits; float value; } low = {.value = 0}, high = {.value = INFINITY}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        const int32_t count = count_from(row, -middle.value);
        if (count == k) return -middle.value;
        if (count > k) high.bits = middle.bits;
        else low.bits = middle.bits + 1;
    }
    return -high.value;
}

static int32_t draw(const Row *row, float min_p, int32_t top_k, float top_p) {
    float floor = logf(min_p);
    if (top_k > 0) floor = fmaxf(floor, top_k_floor(row, top_k));
    if (top_p >= 1) return race(row, floor);
    const double nucleus = top_p * weight_from(row, floor);
    for (;;) {
        const int32_t winner = race(row, floor);
        if (!(row->scaled[winner] < 0)) return winner;  // none is likelier
        floor = nextafterf(row->scaled[winner], 0);
        if (weight_from(row, floor) < nucleus) return winner;
    }
}

static void sample_row(const void *arguments, int64_t index, Thread thread) {
    const Sample *op = arguments;
    const float *logits = op->logits + index * op->vocab_size, temperature = op->temperature[index];
    const int32_t likeliest = op->out[index] = find_likeliest(logits, op->vocab_size);
    if (likeliest == NO_TOKEN || !(temperature > 0)) return;

    Row row = {.size = round_up(op->vocab_size, LANES), .likeliest = likeliest};
    row.scaled = op->workspace + (int64_t)thread.index * 2 * row.size;
    row.weights = row.scaled + row.size;
    row.inner_key = mix_one(op->seed_low[index] + mix_one(op->position[index]));
    row.outer_key = mix_one(op->seed_high[index] ^ row.inner_key);
    const float top = logits[likeliest];
    for (int32_t i = 0; i < row.size; i += LANES) {
        const floats scaled = (load_logits(logits, i, op->vocab_size) - top) / temperature;
        store(row.scaled + i, scaled);
        store(row.weights + i, exponential(scaled));
    }
    op->out[index] = draw(&row, op->min_p[index], op->top_k[index], op->top_p[index]);
}

void op_sample(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, sample_row, arguments); }
