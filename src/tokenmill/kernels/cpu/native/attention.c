// Paged attention with a running softmax. Prefill and decode are the same code.
//
// A *query* is one head of one token. The queries of a sequence that share a kv head are numbered token by token, and
// an item is a run of them. Keys are taken in *spans* that begin at fixed positions, and a key that a query cannot see
// adds exactly zero. So a query's arithmetic depends on its own position alone, not on its item or its step.
#include <float.h>

#include "cache.h"
#include "elementary.h"
#include "tile.h"

enum {
    SPAN = 64,
    SPAN_PAGES = SPAN / PAGE,
    MAX_QUERIES = 48,  // of an item: they share each span while it is in the processor's cache
    ROW = MAX_HEAD_SIZE + CACHE_LINE / sizeof(float),  // not a power of two, so that rows fall in different cache sets
};

typedef struct {
    int32_t sequence, first_query;
} Run;

typedef struct {
    const Attend *op;
    const Run *runs;
    int64_t num_runs, queries_per_run;
} Step;

typedef struct {
    int64_t first, end;
} Range;

typedef struct {
    Range visible;  // positions
    float top;      // the largest score so far; `total` and the query's output are relative to it
    floats total;   // of the weights so far, lane by lane
} Softmax;

typedef struct {
    float queries[MAX_QUERIES][ROW];
    float outputs[MAX_QUERIES][ROW];
    float scores[TILE_ROWS][ROW];  // of one span; they turn into weights
    Softmax softmax[MAX_QUERIES];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "an item must fit in a thread's scratch");

// Offsets of the pages of a span, and of the next one.
typedef struct {
    int64_t pages[2 * SPAN_PAGES];
} Span;

// Consecutive terms of a tile's sums: `depth` pairs of vectors from the cache.
typedef struct {
    const char *left, *right;
    int64_t depth;
    intptr_t ahead;  // from each vector to the memory to prefetch
} Terms;

// out[rows][2 * LANES] (+)= x[rows][all terms] @ terms, whose vectors lie `stride` bytes apart.
INLINE void multiply_tile(DType dtype, int rows, const float *x, const Terms *terms, int count, int64_t stride,
                          bool accumulate, float *out) {
    Pair sums[TILE_ROWS];
    FOR_ROWS(r, rows)
        sums[r] = accumulate ? (Pair){load(out + r * ROW), load(out + r * ROW + LANES)} : (Pair){{0}, {0}};
    for (const Terms *part = terms; part < terms + count; part++) {
        const char *left = part->left, *right = part->right;
        const float *end = x + part->depth;
        PARTLY_UNROLLED for (; x < end; x++, left += stride, right += stride) {
            prefetch(left, part->ahead);
            if (LANES >= PAGE) prefetch(right, part->ahead);  // narrower pairs lie side by side
            const Pair pair = {load_as(dtype, left), load_as(dtype, right)};
            FOR_ROWS(r, rows) add_products(&sums[r], x[r * ROW], pair);
        }
    }
    FOR_ROWS(r, rows) {
        store(out + r * ROW, sums[r].left);
        store(out + r * ROW + LANES, sums[r].right);
    }
}

static void multiply(DType dtype, int rows, const float *x, const Terms *terms, int count, int64_t stride,
                     bool accumulate, float *out) {
    WITH_DTYPE(dtype, WITH_ROWS(rows, multiply_tile(DTYPE, ROWS, x, terms, count, stride, accumulate, out)));
}

// Scores whole pairs of vectors, so also slots that hold no key. Reading keys prefetches their values.
static void score(const Cache *cache, const Span *span, Range keys, int rows, const float *queries, float *scores) {
    const int64_t size = size_of(cache->dtype);
    for (int64_t left = keys.first / (2 * LANES) * (2 * LANES); left < keys.end; left += 2 * LANES) {
        const int64_t right = left + LANES;
        const Terms channels = {cache->keys + span->pages[left / PAGE] + left % PAGE * size,
                                cache->keys + span->pages[right / PAGE] + right % PAGE * size, cache->head_size,
                                (intptr_t)cache->values - (intptr_t)cache->keys};
        multiply(cache->dtype, rows, queries, &channels, 1, PAGE * size, false, scores + left);
    }
}

// Turns one query's scores into weights, and rescales what it has gathered so far to the new top.
static void weigh(const Attend *op, int64_t span_start, Range keys, Softmax *softmax, float *scores, float *output) {
    const int32_t first = softmax->visible.first - span_start, end = softmax->visible.end - span_start;
    const int32_t first_vector = keys.first / LANES * LANES;
    const float scale = op->scale;
    floats tops = splat(softmax->top);
    for (int32_t i = first_vector; i < keys.end; i += LANES) {
        floats scaled = load(scores + i) * scale;
        if (i < first || i + LANES > end)
            scaled = where((lane_numbers() + i >= first) & (lane_numbers() + i < end), scaled, splat(-INFINITY));
        store(scores + i, scaled);
        tops = larger(scaled, tops);
    }
    const float top = largest_lane(tops);
    floats total = softmax->total;
    if (top > softmax->top) {
        const floats shrink = exponential(splat(softmax->top - top));
        for (int64_t i = 0; i < op->cache.head_size; i += LANES) store(output + i, load(output + i) * shrink);
        total *= shrink;
    }
    for (int32_t i = first_vector; i < keys.end; i += LANES) {
        const floats weights = exponential(load(scores + i) - top);
        store(scores + i, weights);
        total += weights;
    }
    softmax->top = top;
    softmax->total = total;
}

// Reads the slots of `keys` and no others, which may hold NaN. Reading values prefetches the next span's keys.
static void gather_values(const Cache *cache, const Span *span, Range keys, int rows, const float *weights,
                          float *outputs) {
    const int64_t size = size_of(cache->dtype), slot_bytes = cache->head_size * size;
    Terms slots[SPAN_PAGES];
    int count = 0;
    for (int64_t first = keys.first; first < keys.end; first += slots[count++].depth) {
        const char *page = cache->values + span->pages[first / PAGE], *values = page + first % PAGE * slot_bytes;
        const char *next_keys = cache->keys + span->pages[first / PAGE + SPAN_PAGES];
        slots[count] = (Terms){values, values + LANES * size, min(PAGE - first % PAGE, keys.end - first),
                               (intptr_t)next_keys - (intptr_t)page};
    }
    for (int64_t channel = 0; channel < cache->head_size; channel += 2 * LANES) {
        multiply(cache->dtype, rows, weights + keys.first, slots, count, slot_bytes, true, outputs + channel);
        for (int i = 0; i < count; i++) {
            slots[i].left += 2 * LANES * size;
            slots[i].right += 2 * LANES * size;
        }
    }
}

// A page outside `visible` may have no block, so the nearest page inside stands in for it.
static Span span_at(const Cache *cache, const int32_t *blocks, int64_t kv_head, Range visible, int64_t start) {
    Span span;
    for (int page = 0; page < 2 * SPAN_PAGES; page++) {
        const uint32_t position = min(max(start + page * PAGE, visible.first), visible.end - 1);
        const uint32_t block_size = cache->block_size;
        span.pages[page] = page_offset(cache, blocks[position / block_size], kv_head, position % block_size);
    }
    return span;
}

// For an item's first span, which no earlier one has prefetched.
INLINE void prefetch_keys(const Cache *cache, const Span *span) {
    for (int page = 0; page < SPAN_PAGES; page++)
        for (int64_t byte = 0; byte < PAGE * cache->head_size * size_of(cache->dtype); byte += CACHE_LINE)
            prefetch(cache->keys + span->pages[page], byte);
}

// What some query from `first` to `end` sees. Both bounds grow with the token.
static Range visible_to(const Scratch *scratch, int64_t first, int64_t end) {
    return (Range){scratch->softmax[first].visible.first, scratch->softmax[end - 1].visible.end};
}

static void attend_spans(const Attend *op, const int32_t *blocks, int64_t kv_head, int64_t count, Scratch *scratch) {
    const Range visible = visible_to(scratch, 0, count);
    const int64_t tiles = divide_up(count, TILE_ROWS);
    for (int64_t start = visible.first / SPAN * SPAN; start < visible.end; start += SPAN) {
        const Span span = span_at(&op->cache, blocks, kv_head, visible, start);
        if (start <= visible.first) prefetch_keys(&op->cache, &span);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t first = start_of_part(tile, tiles, count), end = start_of_part(tile + 1, tiles, count);
            const Range seen = visible_to(scratch, first, end);
            const Range keys = {max(seen.first - start, 0), min(seen.end - start, SPAN)};  // within the span
            if (keys.first >= keys.end) continue;
            score(&op->cache, &span, keys, end - first, (float *)&scratch->queries[first], (float *)scratch->scores);
            for (int64_t q = first; q < end; q++)
                weigh(op, start, keys, &scratch->softmax[q], scratch->scores[q - first], scratch->outputs[q]);
            gather_values(&op->cache, &span, keys, end - first, (float *)scratch->scores,
                          (float *)&scratch->outputs[first]);
        }
    }
}

static void attend_item(const void *context, int64_t item, Thread thread) {
    const Step *step = context;
    const Attend *op = step->op;
    Scratch *scratch = thread.scratch;
    const Run run = step->runs[item % step->num_runs];
    const int64_t kv_head = item / step->num_runs, head_size = op->cache.head_size;
    const int64_t group = op->num_heads / op->cache.num_kv_heads;
    const int64_t qkv_heads = op->num_heads + 2 * op->cache.num_kv_heads;
    const int64_t first_token = op->query_starts[run.sequence], end_token = op->query_starts[run.sequence + 1];
    const int64_t length = op->context_lengths[run.sequence];
    const int64_t count = min(step->queries_per_run, (end_token - first_token) * group - run.first_query);

    float *results[MAX_QUERIES];
    for (int64_t q = 0; q < count; q++) {
        const int64_t token = first_token + (run.first_query + q) / group;
        const int64_t head = kv_head * group + (run.first_query + q) % group, position = length - (end_token - token);
        const Range visible = {max(position - op->behind + 1, 0), min(position + op->ahead, length)};
        scratch->softmax[q] = (Softmax){visible, -FLT_MAX, {0}};
        memcpy(scratch->queries[q], op->qkv + (token * qkv_heads + head) * head_size, head_size * sizeof(float));
        memset(scratch->outputs[q], 0, round_up(head_size, 2 * LANES) * sizeof(float));
        results[q] = op->out + (token * op->num_heads + head) * head_size;
    }
    attend_spans(op, op->block_table + op->table_starts[run.sequence], kv_head, count, scratch);
    for (int64_t q = 0; q < count; q++) {
        const float share = 1 / sum_of_lanes(scratch->softmax[q].total);
        for (int64_t i = 0; i < head_size; i += LANES)
            store_first(results[q] + i, load(scratch->outputs[q] + i) * share, head_size - i);
    }
}

void op_attend(Pool *pool, const void *arguments, int64_t rows) {
    const Attend *op = arguments;
    const int64_t group = op->num_heads / op->cache.num_kv_heads;
    // Shorter runs only if threads would otherwise have nothing to do.
    const int64_t queries_per_run = min(divide_up(rows * op->num_heads, pool_threads(pool)), MAX_QUERIES);
    Run *runs = (Run *)op->workspace;
    int64_t num_runs = 0;
    for (int32_t sequence = 0; sequence < op->num_sequences && op->query_starts[sequence] < rows; sequence++) {
        const int64_t queries = (op->query_starts[sequence + 1] - op->query_starts[sequence]) * group;
        for (int32_t first = 0; first < queries; first += queries_per_run) runs[num_runs++] = (Run){sequence, first};
    }
    parallel_for(pool, num_runs * op->cache.num_kv_heads, attend_item, &(Step){op, runs, num_runs, queries_per_run});
}
