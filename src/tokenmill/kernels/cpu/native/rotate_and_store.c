// One pass over the fused projection: normalises and rotates queries and keys in place, and caches keys and values.
#include "cache.h"
#include "norm.h"

enum { TOKENS_PER_ITEM = 8 };  // neighbouring tokens' keys share cache lines

typedef struct {
    const RotateAndStore *op;
    int64_t tokens;
} Step;

static void rotate(float *head, const float *angles, int64_t half) {
    for (int64_t i = 0, left = half; left > 0; i += LANES, left -= LANES) {
        const floats cos = load_first(angles + i, left), sin = load_first(angles + half + i, left);
        const floats low = load_first(head + i, left), high = load_first(head + half + i, left);
        store_first(head + i, low * cos - high * sin, left);
        store_first(head + half + i, high * cos + low * sin, left);
    }
}

INLINE void store_head(DType dtype, const Cache *cache, int64_t slot, int64_t kv_head, const float *key,
                       const float *value) {
    const int64_t page = page_offset(cache, slot / cache->block_size, kv_head, slot % cache->block_size);
    const int64_t size = size_of(dtype), head_size = cache->head_size;
    char *key_column = cache->keys + page + slot % PAGE * size;
    char *value_row = cache->values + page + slot % PAGE * head_size * size;
    const float key_scale = cache->key_scale, value_scale = cache->value_scale;
    for (int64_t i = 0, left = head_size; left > 0; i += LANES, left -= LANES) {
        // A mask can hide a NaN key from earlier tokens, whose blocks other requests may share, but not a NaN value.
        const floats keys = load_first(key + i, left), values = load_first(value + i, left);
        const ints is_finite = (values > -INFINITY) & (values < INFINITY);
        scatter(dtype, key_column + i * PAGE * size, PAGE, where(is_finite, keys / key_scale, splat(NAN)), left);
        scatter(dtype, value_row + i * size, 1, where(is_finite, values / value_scale, splat(0)), left);
    }
}

static void prepare_head(const RotateAndStore *op, const Norm *norm, int64_t token, float *head) {
    if (norm->gain) normalize_row(norm, head, head, op->cache.head_size);
    if (op->rotary) rotate(head, op->rotary + op->positions[token] * op->rotated, op->rotated / 2);
}

static void process_token(const RotateAndStore *op, int64_t token) {
    const int64_t head_size = op->cache.head_size, num_kv_heads = op->cache.num_kv_heads;
    for (int64_t h = 0; h < op->qkv.num_heads; h++)
        prepare_head(op, &op->query_norm, token, query_at(&op->qkv, token, h, head_size));
    if (!op->qkv.has_keys) return;
    float *key = query_at(&op->qkv, token, op->qkv.num_heads, head_size), copy[MAX_HEAD_SIZE];
    for (int64_t h = 0; h < num_kv_heads; h++, key += head_size) {
        float *value = op->qkv.has_values ? key + num_kv_heads * head_size : memcpy(copy, key, head_size * sizeof *key);
        if (op->value_norm.gain) normalize_row(&op->value_norm, value, value, head_size);
        prepare_head(op, &op->key_norm, token, key);
        WITH_CACHE_DTYPE(op->cache.dtype, store_head(DTYPE, &op->cache, op->slots[token], h, key, value));
    }
}

static void process_tokens(const void *context, int64_t item, Thread thread) {
    (void)thread;
    const Step *step = context;
    for (int64_t token = item * TOKENS_PER_ITEM; token < min((item + 1) * TOKENS_PER_ITEM, step->tokens); token++)
        if (step->op->slots[token] >= 0) process_token(step->op, token);
}

void op_rotate_and_store(Pool *pool, const void *arguments, int64_t rows) {
    parallel_for(pool, divide_up(rows, TOKENS_PER_ITEM), process_tokens, &(Step){arguments, rows});
}
