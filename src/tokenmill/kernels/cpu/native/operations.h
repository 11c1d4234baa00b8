// What Python calls. kernels/reference/ defines each operation, and kernels/operands.py their terms.
//
// Every field is 8 bytes, so that Python lays a struct out by listing its fields in order (call.py).
// An operation works on its first `rows` rows, and spreads the work over the pool itself.
#pragma once

#include <stdint.h>

#include "pool.h"

typedef int64_t DType;
enum { BFLOAT16, FLOAT16, FLOAT32, FLOAT8_E4M3, FLOAT8_E5M2 };  // the last two only for the cache

typedef int64_t Activation;
enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, CLAMPED_SWIGLU };

typedef int64_t Code;
enum { INT4, INT8, FP4, FP8 };

typedef struct {
    Code code;
    int64_t group_size;  // 0: the matrix holds floats
    int64_t has_zeros;
    const int32_t *order;  // or null
} Encoding;

typedef struct {
    char *data;         // panels, as panel.h or codes.h lays them out
    const float *bias;  // in the checkpoint's order, or null
    DType dtype;        // of floats
    Encoding encoding;
    int64_t width;  // of the product: a gated matrix has twice as many outputs
    int64_t inputs;
    int64_t gated;
} Matrix;

typedef struct {
    const float *gain;  // null: there is no norm
    const float *bias;  // or null
    double eps;
    int64_t centered;
} Norm;

// A matrix's adapter slots, as adapters.h lays them out, and the step's routing.
typedef struct {
    const int32_t *token_slots;  // null: there are no adapters
    const int32_t *tile_tokens;
    int64_t num_places;  // in tile_tokens
    int64_t inputs;
    int64_t outputs;
    int64_t num_parts;
    const int32_t *part_bounds;  // [num_parts + 1]
    const int32_t *rank_bounds;  // [slots][num_parts + 1]
    DType dtype;
    char *down;  // [slots][down_bytes]
    int64_t down_bytes;
    char *up;  // [slots][up_bytes]
    int64_t up_bytes;
    const float *gains;  // [slots][outputs]
    float *changes;      // [the rows that are worked on at once][change_stride]
    int64_t change_stride;
    char *workspace;     // [threads][workspace_bytes], for a band of inputs and a band of ranks
    int64_t workspace_bytes;
} Adapters;

typedef struct {
    char *keys;  // pages, as cache.h lays them out
    char *values;
    DType dtype;
    double key_scale;  // what is stored has been divided by these
    double value_scale;
    int64_t block_size;
    int64_t num_kv_heads;
    int64_t head_size;
} Cache;

// Each token's queries, keys and values, of which AttentionSpec.projections may leave some out.
typedef struct {
    float *rows;
    int64_t width;
    int64_t num_heads;
    int64_t gated;
    int64_t has_keys;
    int64_t has_values;
} Projections;

typedef struct {
    Matrix matrix;
    const char *weight;
    DType weight_dtype;
    int64_t output_stride;  // in numbers
    int64_t input_stride;
} Pack;

typedef struct {
    Matrix matrix;
    const uint8_t *codes;
    int64_t output_stride;
    int64_t input_stride;
    const float *row_scales;  // [outputs]
    const float *scales;      // [outputs][groups]
    const uint8_t *zeros;     // the same, or null
} PackCodes;

typedef struct {
    Matrix table;
    const int32_t *ids;
    Adapters adapters;
    float *out;
} Embed;

typedef struct {
    int32_t *token_ids;
    const int32_t *drawn;
    int64_t num_drawn;
} FillPending;

typedef struct {
    const float *x;
    const int32_t *indices;
    float *out;
    int64_t x_rows;
    int64_t size;
} TakeRows;

typedef struct {
    float *logits;
    int64_t vocab_size;
    const uint32_t *masks;  // rows of a bit for each token, in whole words
    const int32_t *places;  // each row's mask, or -1
} Mask;

typedef struct {
    float *x;
    const float *y;
    int64_t size;
} Add;

typedef struct {
    float *x;
    double factor;
    double soft_cap;  // 0: there is none
    int64_t size;
} Scale;

typedef struct {
    float *x;
    int64_t size;
    const float *y;
    int64_t y_size;
    int64_t first_column;
    int64_t num_columns;  // `size`, or 1
    int64_t sigmoid;
} Multiply;

typedef struct {
    const float *x;
    Norm norm;
    int64_t accumulate;  // add to `out`, which is the residual, and multiply the sum by the factor
    double factor;
    float *out;
    int64_t size;  // of a run
    int64_t runs;  // in a row
} Normalize;

typedef struct {
    const float *x;
    Norm norm;
    Matrix matrix;
    Adapters adapters;
    Activation activation;
    int64_t accumulate;  // add to `out`, which is the residual
    float *out;
    char *workspace;  // for the bands of that many rows
    int64_t workspace_rows;
} Linear;

typedef struct {
    const float *x;
    Norm norm;
    const float *scores;  // [rows][count]: the router's product
    int64_t count;
    int64_t num_chosen;
    int64_t renormalised;
    const float *scales;  // [count], or null
    Matrix up;  // the first expert's; the others' panels and biases follow its own
    Matrix down;
    Activation activation;
    int64_t accumulate;  // add to `out`, which is the residual and may be x
    float *out;
    int64_t group_rows;        // the most that share one reading of an expert
    int64_t workspace_tokens;  // each of the rest has a row for every choice of that many tokens
    char *choices;             // of 3 words
    char *groups;              // of 3 words
    int32_t *sources;
    char *bands;      // for the input of either matrix
    float *products;  // for the product of either
} MixExperts;

typedef struct {
    Projections qkv;
    Norm query_norm;
    Norm key_norm;
    Norm value_norm;
    const float *rotary;  // or null
    int64_t rotated;
    const int32_t *positions;
    const int32_t *slots;
    Cache cache;
} RotateAndStore;

typedef struct {
    Projections qkv;  // after rotate_and_store
    double scale;
    double soft_cap;     // 0: there is none
    const float *sinks;  // or null
    int64_t behind;  // a query at p sees the keys after p - behind and before p + ahead
    int64_t ahead;
    const int32_t *further;  // or null: each token's addition to `ahead`
    Cache cache;
    int64_t num_sequences;
    const int32_t *query_starts;
    const int32_t *context_lengths;
    const int32_t *table_starts;
    const int32_t *block_table;
    float *out;
    int32_t *workspace;  // [rows * num_heads / num_kv_heads][2]
    char *partials;      // [num_partials][2 + head_size] floats
    int64_t num_partials;
} Attend;

typedef struct {
    const float *qkvz;
    const float *steps;
    int64_t num_key_heads;
    int64_t num_value_heads;
    int64_t key_size;
    int64_t value_size;
    const float *convolution;
    int64_t taps;  // its rows
    const float *decay_rates;
    const float *step_bias;
    Norm norm;
    float *matrices;  // in strips, as delta.c lays them out
    float *tails;
    int64_t num_sequences;
    const int32_t *query_starts;
    const int32_t *reads;
    const int32_t *writes;
    float *out;
} Recur;

typedef struct {
    const float *logits;
    int64_t vocab_size;
    const float *temperature;
    const float *top_p;
    const float *min_p;
    const int32_t *top_k;
    const uint32_t *seed_low;
    const uint32_t *seed_high;
    const uint32_t *position;
    int32_t *out;
    float *workspace;  // [threads][2][vocab_size, rounded up to LANES]
} Sample;

typedef struct {
    const float *logits;
    int64_t vocab_size;
    float *out;
} LogSoftmax;

typedef struct {
    const float *scores;
    int64_t vocab_size;
    const float *chosen;
    int64_t count;  // at most vocab_size
    int32_t *ranks;
    int32_t *best_ids;
    float *best_scores;
} Rank;

// Each takes the struct of its name.
typedef void Operation(Pool *pool, const void *arguments, int64_t rows);
EXPORT Operation op_pack, op_pack_codes, op_embed, op_fill_pending, op_take_rows, op_add, op_scale, op_multiply,
    op_normalize, op_linear, op_mix_experts, op_rotate_and_store, op_attend, op_recur, op_mask, op_sample,
    op_log_softmax, op_rank;

typedef struct {
    Operation *operation;
    const void *arguments;
    int64_t rows;  // that its tensors have
} Call;

// Makes the calls in order, each on at most `live_rows` rows.
EXPORT void run_program(Pool *pool, const Call *calls, int64_t count, int64_t live_rows);
