// Log-probabilities, and where tokens stand among them.
#include "elementary.h"
#include "logits.h"

static void log_softmax_row(const void *arguments, int64_t index, Thread thread) {
    (void)thread;
    const LogSoftmax *op = arguments;
    const int64_t size = op->vocab_size;
    const float *logits = op->logits + index * size;
    floats tops = splat(-INFINITY);
    for (int64_t i = 0; i < size; i += LANES) tops = larger(load_logits(logits, i, size), tops);
    const float top = largest_lane(tops);
    double total = 0;
    for (int64_t first = 0; first < size; first += SUMMED_RUN) {
        floats sums = {0};
        for (int64_t i = first; i < min(first + SUMMED_RUN, size); i += LANES)
            sums += exponential(load_logits(logits, i, size) - top);
        total += sum_of_lanes(sums);
    }
    const float log_total = log(total);
    float *out = op->out + index * size;
    for (int64_t i = 0; i < size; i += LANES)
        store_first(out + i, load_first(logits + i, size - i) - top - log_total, size - i);
}

void op_log_softmax(Pool *pool, const void *arguments, int64_t rows) {
    parallel_for(pool, rows, log_softmax_row, arguments);
}

// Overwrites `place`, and moves up past every lower score. So among equals the lowest id is first, as in a greedy draw.
INLINE void insert(int32_t *ids, float *best, int64_t place, int32_t id, float score) {
    for (; place > 0 && best[place - 1] < score; place--) ids[place] = ids[place - 1], best[place] = best[place - 1];
    ids[place] = id, best[place] = score;
}

static void rank_row(const void *arguments, int64_t index, Thread thread) {
    (void)thread;
    const Rank *op = arguments;
    const int64_t size = op->vocab_size, count = op->count;
    const float *scores = op->scores + index * size, chosen = op->chosen[index];
    words above = {0};
    for (int64_t i = 0; i < size; i += LANES) above -= (words)(load_logits(scores, i, size) > chosen);
    op->ranks[index] = 1 + sum_of_words(above);
    if (!count) return;

    int32_t *ids = op->best_ids + index * count;
    float *best = op->best_scores + index * count;
    for (int32_t id = 0; id < count; id++) insert(ids, best, id, id, scores[id]);
    for (int64_t first = count; first < size; first += LANES) {
        if (!any_lane(load_logits(scores, first, size) > best[count - 1])) continue;
        for (int32_t id = first; id < min(first + LANES, size); id++)
            if (scores[id] > best[count - 1]) insert(ids, best, count - 1, id, scores[id]);
    }
}

void op_rank(Pool *pool, const void *arguments, int64_t rows) { parallel_for(pool, rows, rank_row, arguments); }
