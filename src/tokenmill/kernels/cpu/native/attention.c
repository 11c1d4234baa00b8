// Paged attention with a running softmax. Prefill and decode are the same code.
//
// A *query* is one head of one token. The queries of a sequence that share a kv head are numbered token by token, and
// an item is a run of them. Keys are taken in *spans*, and spans in *segments*, both of which begin at fixed positions.
// Each segment has a softmax of its own, and they are folded in order. A key that a query cannot see adds exactly zero.
// So a query's arithmetic depends on its own position alone: not on its item, its step, or who takes which segment.
#include "cache_product.h"
#include "softmax.h"

enum {
    SPAN_PAGES = SPAN / PAGE,
    SEGMENT = 8 * SPAN,
    MAX_QUERIES = 48,  // of an item: they share each span while it is in the processor's cache
    MAX_TILES = (MAX_QUERIES + TILE_ROWS - 1) / TILE_ROWS,
};

typedef struct {
    int32_t sequence, first_query;
} Run;

typedef struct {
    const Attend *op;
    const Run *runs;
    int64_t num_runs, queries_per_run;
    int64_t segments;  // above 1, each is an item of its own, and leaves a Partial for each query
} Step;

typedef struct {
    Tally tally;
    float output[];
} Partial;

// Lies in a thread's scratch.
typedef struct {
    float rows[MAX_QUERIES * ROW];
    Softmax softmax[MAX_QUERIES];
    Pair panel[MAX_HEAD_SIZE];
    Range visible[MAX_QUERIES];   // positions; both bounds grow with the token
    int64_t places[MAX_QUERIES];  // among all the step's queries, as they lie in its result
    int64_t count, kv_head;
    const int32_t *blocks;
} Item;

_Static_assert(sizeof(Item) <= SCRATCH_BYTES, "an item must fit in a thread's scratch");

// Queries and weights have the type operand_dtype(cache.dtype), so they may fill only half of their room.
INLINE float *query_of(Item *item, int64_t q) { return item->rows + q * ROW; }
INLINE float *scores_of(Item *item, int64_t q) { return query_of(item, q) + MAX_HEAD_SIZE; }  // of a span; then weights
INLINE float *output_of(Item *item, int64_t q) { return scores_of(item, q) + SPAN; }          // of a segment

typedef struct {
    int64_t first_query, rows;
    Range keys;  // that some of these queries see, counted from the start of the span
} Tile;

typedef struct {
    int64_t pages[2 * SPAN_PAGES];  // offsets: of its own, and of the next span's
    Range keys;                     // that some tile sees
    int num_tiles;
    Tile tiles[MAX_TILES];
} Span;

// What some query from `first` to `end` sees.
static Range visible_to(const Item *item, int64_t first, int64_t end) {
    return (Range){item->visible[first].first, item->visible[end - 1].end};
}

// Those among the `count` positions from `start`, counted from there.
INLINE Range within(Range positions, int64_t start, int64_t count) {
    return (Range){max(positions.first - start, 0), min(positions.end - start, count)};
}

static void find_span(const Cache *cache, const Item *item, int64_t start, Span *span) {
    const int64_t count = item->count;
    const Range visible = visible_to(item, 0, count);
    for (int page = 0; page < 2 * SPAN_PAGES; page++) {
        // A page that is not visible may have no block, or behind a window another sequence's. Its entry is never read:
        // the nearest visible page stands in for it.
        const uint32_t position = min(max(start + page * PAGE, visible.first), visible.end - 1);
        const uint32_t block_size = cache->block_size, block = item->blocks[position / block_size];
        span->pages[page] = page_offset(cache, block, item->kv_head, position % block_size);
    }
    span->keys = within(visible, start, SPAN);
    span->num_tiles = 0;
    for (int64_t tile = 0, tiles = divide_up(count, TILE_ROWS); tile < tiles; tile++) {
        const int64_t first = start_of_part(tile, tiles, count), end = start_of_part(tile + 1, tiles, count);
        const Range keys = within(visible_to(item, first, end), start, SPAN);
        if (keys.first < keys.end) span->tiles[span->num_tiles++] = (Tile){first, end - first, keys};
    }
}

// Returns whether the tiles are to take the panel.
INLINE bool prepare_panel(const Span *span, const Operand *operand, Item *item) {
    const bool is_needed = span->num_tiles > 1 || splits_a_beat(operand);
    if (is_needed) fill_panel(operand, item->panel);
    return is_needed;
}

// Scores whole pairs of vectors, so also slots that hold no key. Reading keys prefetches their values.
static void score(const Cache *cache, const Span *span, Item *item) {
    const DType dtype = cache->dtype;
    const int64_t size = size_of(dtype), head_size = cache->head_size;
    const Range all = {0, head_size};
    for (int64_t left = span->keys.first / (2 * LANES) * (2 * LANES); left < span->keys.end; left += 2 * LANES) {
        const int64_t right = left + LANES, pages[] = {span->pages[left / PAGE], span->pages[right / PAGE]};
        Beats beats = {
            .left = cache->keys + pages[0] + left % PAGE * size,
            .right = cache->keys + pages[1] + right % PAGE * size,
            .depth = beats_of(dtype, all).end,
            .wanted = {cache->values + pages[0] + left % PAGE * head_size * size, cache->values + pages[1]},
        };
        const Operand channels = {dtype, all, PAGE * size, &beats, 1};
        const bool has_panel = prepare_panel(span, &channels, item);
        for (const Tile *tile = span->tiles; tile < span->tiles + span->num_tiles; tile++) {
            if (left >= tile->keys.end || right + LANES <= tile->keys.first) continue;
            const float *queries = query_of(item, tile->first_query);
            float *scores = scores_of(item, tile->first_query) + left;
            if (has_panel) multiply_panel(dtype, tile->rows, queries, item->panel, all, false, scores);
            else multiply_cached(tile->rows, queries, &channels, false, scores);
        }
    }
}

// The scores have been divided by the cap. It works on the same whole vectors as `weigh`.
static void cap_scores(float cap, const Span *span, Item *item) {
    for (const Tile *tile = span->tiles; tile < span->tiles + span->num_tiles; tile++)
        for (int64_t q = tile->first_query; q < tile->first_query + tile->rows; q++)
            for (int64_t key = tile->keys.first / LANES * LANES; key < tile->keys.end; key += LANES)
                store(scores_of(item, q) + key, hyperbolic_tangent(load(scores_of(item, q) + key)) * cap);
}

INLINE void weigh_span(DType dtype, const Span *span, int64_t start, Item *item, int64_t head_size) {
    for (const Tile *tile = span->tiles; tile < span->tiles + span->num_tiles; tile++)
        for (int64_t q = tile->first_query, end = q + tile->rows; q < end; q++) {
            const Range visible = within(item->visible[q], start, SPAN), whole = {0, SPAN};
            Softmax *softmax = &item->softmax[q];
            float *scores = scores_of(item, q), *output = output_of(item, q);
            // Most spans are seen whole, and constant bounds make short work of them.
            if (visible.end - visible.first == SPAN) weigh(dtype, softmax, whole, whole, scores, output, head_size);
            else weigh(dtype, softmax, tile->keys, visible, scores, output, head_size);
        }
}

// Slots outside the span's keys may hold NaN, and enter no sum. Reading values prefetches the next span's keys.
static void gather_values(const Cache *cache, const Span *span, Item *item) {
    const DType dtype = cache->dtype;
    const int64_t size = size_of(dtype);
    Beats pages[SPAN_PAGES];
    Operand slots = {dtype, span->keys, cache->head_size * size, pages, 0};
    for (int64_t page = span->keys.first / PAGE; page * PAGE < span->keys.end; page++) {
        const Range beats = beats_of(dtype, within(span->keys, page * PAGE, PAGE));
        const char *values = cache->values + span->pages[page] + beats.first * terms_per_beat(dtype) * slots.stride;
        const char *next_keys = cache->keys + span->pages[page + SPAN_PAGES];
        slots.parts[slots.count++] = (Beats){
            .left = values,
            .right = values + LANES * size,
            .depth = beats.end - beats.first,
            .wanted = {next_keys, next_keys + LANES * PAGE * size},
        };
    }
    for (int64_t channel = 0; channel < cache->head_size; channel += 2 * LANES) {
        const bool has_panel = prepare_panel(span, &slots, item);
        for (const Tile *tile = span->tiles; tile < span->tiles + span->num_tiles; tile++) {
            const float *weights = scores_of(item, tile->first_query);
            float *outputs = output_of(item, tile->first_query) + channel;
            if (has_panel) multiply_panel(dtype, tile->rows, weights, item->panel, tile->keys, true, outputs);
            else multiply_cached(tile->rows, weights, &slots, true, outputs);
        }
        for (Beats *part = slots.parts; part < slots.parts + slots.count; part++) {
            part->left += 2 * LANES * size;
            part->right += 2 * LANES * size;
            for (int stream = 0; stream < STREAMS; stream++) part->wanted[stream] += 2 * LANES * PAGE * size;
        }
    }
}

// For an item's first span, which no earlier one has prefetched.
INLINE void prefetch_keys(const Cache *cache, const Span *span) {
    for (int page = 0; page < SPAN_PAGES; page++)
        for (int64_t byte = 0; byte < PAGE * cache->head_size * size_of(cache->dtype); byte += CACHE_LINE)
            prefetch(cache->keys + span->pages[page], byte);
}

// Leaves each query's softmax and output in the item.
static void attend_segment(const Attend *op, Item *item, int64_t segment) {
    const Cache *cache = &op->cache;
    for (int64_t q = 0; q < item->count; q++) {
        item->softmax[q] = EMPTY_SOFTMAX;
        memset(output_of(item, q), 0, round_up(cache->head_size, 2 * LANES) * sizeof(float));
    }
    const Range visible = visible_to(item, 0, item->count);
    const int64_t end = min(visible.end, (segment + 1) * SEGMENT);
    for (int64_t start = max(visible.first / SPAN * SPAN, segment * SEGMENT); start < end; start += SPAN) {
        Span span;
        find_span(cache, item, start, &span);
        if (start <= visible.first) prefetch_keys(cache, &span);
        score(cache, &span, item);
        if (op->soft_cap) cap_scores(op->soft_cap, &span, item);
        WITH_OPERAND_DTYPE(cache->dtype, weigh_span(DTYPE, &span, start, item, cache->head_size));
        gather_values(cache, &span, item);
    }
}

// Runs are numbered kv head by kv head. The queries take on the scales of the scores and of the cached keys.
static Item *prepare_item(const Step *step, int64_t run_number, Item *item) {
    const Attend *op = step->op;
    const Run run = step->runs[run_number % step->num_runs];
    const int64_t head_size = op->cache.head_size, group = op->qkv.num_heads / op->cache.num_kv_heads;
    const int64_t first_token = op->query_starts[run.sequence], end_token = op->query_starts[run.sequence + 1];
    const int64_t length = op->context_lengths[run.sequence];
    const DType operand = operand_dtype(op->cache.dtype);
    const double cap = op->soft_cap ? op->soft_cap : 1;
    const float scale = op->scale * op->cache.key_scale * cache_unit(op->cache.dtype) / cap;
    item->count = min(step->queries_per_run, (end_token - first_token) * group - run.first_query);
    item->kv_head = run_number / step->num_runs;
    item->blocks = op->block_table + op->table_starts[run.sequence];
    for (int64_t q = 0; q < item->count; q++) {
        const int64_t token = first_token + (run.first_query + q) / group, position = length - (end_token - token);
        const int64_t head = item->kv_head * group + (run.first_query + q) % group;
        const float *query = query_at(&op->qkv, token, head, head_size);
        char *scaled = (char *)query_of(item, q);
        for (int64_t i = 0; i < head_size; i += LANES)
            store_as(operand, scaled + i * size_of(operand), load_first(query + i, head_size - i) * scale);
        const int64_t ahead = op->ahead + (op->further ? op->further[token] : 0);
        item->visible[q] = (Range){max(position - op->behind + 1, 0), min(position + ahead, length)};
        item->places[q] = token * op->qkv.num_heads + head;
    }
    return item;
}

static float *result_at(const Attend *op, int64_t place) { return op->out + place * op->cache.head_size; }

// A sink is a segment before all others, of one key whose value is zero.
static Tally begin_result(const Attend *op, int64_t place) {
    memset(result_at(op, place), 0, op->cache.head_size * sizeof(float));
    return op->sinks ? (Tally){op->sinks[place % op->qkv.num_heads], 1} : EMPTY_TALLY;
}

static void finish_result(const Attend *op, int64_t place, Tally tally) {
    const float share = (float)(op->cache.value_scale * cache_unit(op->cache.dtype)) / tally.total;
    const int64_t head_size = op->cache.head_size, num_heads = op->qkv.num_heads;
    const float *gates = op->qkv.gated ? query_at(&op->qkv, place / num_heads, place % num_heads, head_size) + head_size
                                       : NULL;
    float *result = result_at(op, place);
    for (int64_t i = 0, left = head_size; left > 0; i += LANES, left -= LANES) {
        const floats mean = load_first(result + i, left) * share;
        store_first(result + i, gates ? mean * sigmoid(load_first(gates + i, left)) : mean, left);
    }
}

static void attend_run(const void *context, int64_t run_number, Thread thread) {
    const Attend *op = ((const Step *)context)->op;
    Item *item = prepare_item(context, run_number, thread.scratch);
    const Range visible = visible_to(item, 0, item->count);
    Tally tallies[MAX_QUERIES];
    for (int64_t q = 0; q < item->count; q++) tallies[q] = begin_result(op, item->places[q]);
    for (int64_t segment = visible.first / SEGMENT; segment * SEGMENT < visible.end; segment++) {
        attend_segment(op, item, segment);
        for (int64_t q = 0; q < item->count; q++)
            fold(&tallies[q], result_at(op, item->places[q]), tally_of(&item->softmax[q]), output_of(item, q),
                 op->cache.head_size);
    }
    for (int64_t q = 0; q < item->count; q++) finish_result(op, item->places[q], tallies[q]);
}

static Partial *partial_at(const Step *step, int64_t place, int64_t segment) {
    const int64_t bytes = sizeof(Partial) + step->op->cache.head_size * sizeof(float);
    return (Partial *)(step->op->partials + (place * step->segments + segment) * bytes);
}

static void attend_segment_of_run(const void *context, int64_t number, Thread thread) {
    const Step *step = context;
    const int64_t segment = number % step->segments;
    Item *item = prepare_item(step, number / step->segments, thread.scratch);
    attend_segment(step->op, item, segment);
    for (int64_t q = 0; q < item->count; q++) {
        Partial *partial = partial_at(step, item->places[q], segment);
        partial->tally = tally_of(&item->softmax[q]);
        memcpy(partial->output, output_of(item, q), step->op->cache.head_size * sizeof(float));
    }
}

static void fold_partials(const void *context, int64_t place, Thread thread) {
    (void)thread;
    const Step *step = context;
    Tally tally = begin_result(step->op, place);
    for (int64_t segment = 0; segment < step->segments; segment++) {
        const Partial *partial = partial_at(step, place, segment);
        fold(&tally, result_at(step->op, place), partial->tally, partial->output, step->op->cache.head_size);
    }
    finish_result(step->op, place, tally);
}

void op_attend(Pool *pool, const void *arguments, int64_t rows) {
    const Attend *op = arguments;
    int32_t sequences = 0, longest = 0;
    for (; sequences < op->num_sequences && op->query_starts[sequences] < rows; sequences++)
        longest = max(longest, op->context_lengths[sequences]);
    const int64_t all_queries = op->query_starts[sequences] * op->qkv.num_heads, threads = pool_threads(pool);
    // A few long runs would not divide evenly among the threads, so their segments are shared out.
    int64_t segments = divide_up(longest, SEGMENT);
    if (threads == 1 || all_queries * segments > op->num_partials) segments = 1;
    // Shorter runs only if threads would otherwise have nothing to do.
    const int64_t queries_per_run = min(divide_up(all_queries * segments, threads), MAX_QUERIES);

    const int64_t group = op->qkv.num_heads / op->cache.num_kv_heads;
    Run *runs = (Run *)op->workspace;
    int64_t num_runs = 0;
    for (int32_t sequence = 0; sequence < sequences; sequence++) {
        const int64_t queries = (op->query_starts[sequence + 1] - op->query_starts[sequence]) * group;
        for (int32_t first = 0; first < queries; first += queries_per_run) runs[num_runs++] = (Run){sequence, first};
    }
    const Step step = {op, runs, num_runs, queries_per_run, segments};
    parallel_for(pool, num_runs * op->cache.num_kv_heads * segments, segments > 1 ? attend_segment_of_run : attend_run,
                 &step);
    if (segments > 1) parallel_for(pool, all_queries, fold_partials, &step);
}
