// The layout of the KV cache.
//
// A *page* is one head's share of PAGE consecutive slots, and the cache is [blocks][kv heads][block size / PAGE] pages.
// A page of keys is [head size][PAGE], and a page of values [PAGE][head size]: in both products of attention, lanes
// then run across the result. The last page is followed by two vectors of slack, since whole vectors are read.
#pragma once

#include "dtype.h"

enum { PAGE = 16, MAX_HEAD_SIZE = 256 };

// In bytes, the same for keys and values. `offset` is any slot of the page, counted from the start of its block.
INLINE int64_t page_offset(const Cache *cache, int64_t block, int64_t kv_head, int64_t offset) {
    const int64_t first_slot = (block * cache->num_kv_heads + kv_head) * cache->block_size + offset / PAGE * PAGE;
    return first_slot * cache->head_size * size_of(cache->dtype);
}
