// Low-rank adapters. A token's *change* is up @ down @ x, and its product y becomes gains * (y + change).
//
// A slot's factors are ordinary packed matrices. `down` is one for all parts: part p has its rows from rank_bounds[p],
// a multiple of LANES. `up` is one for each part, end to end. So work and memory follow the slot's own ranks.
#pragma once

#include "panel.h"

enum { RUN = 16 };  // places of the routing's tiles that one thread takes at a time; it divides every tile

// The slot that changes this token's product, or -1.
INLINE int64_t slot_of(const Adapters *adapters, int64_t token) {
    const int64_t slot = adapters->token_slots ? adapters->token_slots[token] : -1, parts = adapters->num_parts;
    return slot >= 0 && adapters->rank_bounds[slot * (parts + 1) + parts] > 0 ? slot : -1;
}

// What one token's adapter does to each output.
typedef struct {
    const float *change;  // null: nothing
    const float *gains;
} Adaptation;

// For a token whose change is in row `row` of `changes`.
INLINE Adaptation adaptation_of(const Adapters *adapters, int64_t token, int64_t row) {
    const int64_t slot = slot_of(adapters, token);
    if (slot < 0) return (Adaptation){NULL, NULL};
    return (Adaptation){adapters->changes + row * adapters->change_stride, adapters->gains + slot * adapters->outputs};
}

// One vector of the product.
INLINE floats adapted(Adaptation adaptation, Outputs outputs, floats y) {
    const floats change = load_first(adaptation.change + outputs.first, outputs.count);
    return (y + change) * load_first(adaptation.gains + outputs.first, outputs.count);
}

// For those of a run's tokens that are among the `rows` from `first_row`, whose change is the first of `changes`.
void compute_changes(const Linear *op, int64_t run, int64_t first_row, int64_t rows, Thread thread);

// Applies the token's adapter, if it has one, to row `id` of a table.
void adapt_embedding(const Adapters *adapters, int64_t token, int64_t id, float *embedding, Thread thread);
