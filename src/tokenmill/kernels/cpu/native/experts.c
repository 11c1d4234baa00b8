// out (+)= the weighted sum of what each token's experts make of norm(x)
//
// A *choice* is one expert of one token. Choices are sorted by expert into *places*, and a *group* is a run of places
// of one expert: a block of an ordinary matmul. One loop takes the strips of all groups, so a single token keeps every
// thread busy, and many tokens share each reading of an expert. A token's terms are added in the order of its scores.
#include "elementary.h"
#include "linear.h"

typedef struct {
    int32_t expert, place;
    float weight;
} Choice;

typedef struct {
    int32_t expert, first_place, rows;
} Group;

// As many tokens as the workspace holds.
typedef struct {
    const MixExperts *op;
    int64_t first_token, tokens;
    Choice *choices;   // [tokens][num_chosen]
    int32_t *sources;  // each place's token
    Group *groups;
    int64_t num_groups, largest_group;
} Round;

// NaN beats any number, so that it reaches the token's result.
INLINE bool beats(float score, float other) { return !(score <= other) && other == other; }

INLINE float exponential_of(float x) { return exponential(splat(x))[0]; }

static void choose(const void *context, int64_t token, Thread thread) {
    (void)thread;
    const Round *round = context;
    const int64_t count = round->op->count, num_chosen = round->op->num_chosen;
    const float *scores = round->op->scores + (round->first_token + token) * count;
    Choice *chosen = round->choices + token * num_chosen;
    for (int32_t expert = 0; expert < count; expert++) {
        int64_t rank = min(expert, num_chosen);
        for (; rank > 0 && beats(scores[expert], scores[chosen[rank - 1].expert]); rank--)
            if (rank < num_chosen) chosen[rank].expert = chosen[rank - 1].expert;
        if (rank < num_chosen) chosen[rank].expert = expert;
    }
    const bool renormalised = round->op->renormalised;
    const float top = scores[chosen[0].expert];
    float total = 0;
    for (int64_t i = 0; i < (renormalised ? num_chosen : count); i++)
        total += exponential_of(scores[renormalised ? chosen[i].expert : i] - top);
    for (Choice *choice = chosen; choice < chosen + num_chosen; choice++) {
        choice->weight = exponential_of(scores[choice->expert] - top) / total;
        if (round->op->scales) choice->weight *= round->op->scales[choice->expert];
    }
}

static void sort_into_groups(Round *round) {
    const MixExperts *op = round->op;
    const int64_t num_choices = round->tokens * op->num_chosen;
    int32_t takers[op->count], next_places[op->count];
    memset(takers, 0, sizeof takers);
    for (int64_t i = 0; i < num_choices; i++) takers[round->choices[i].expert]++;
    round->num_groups = round->largest_group = 0;
    for (int32_t expert = 0, place = 0; expert < op->count; expert++) {
        next_places[expert] = place;
        for (int64_t part = 0, parts = divide_up(takers[expert], op->group_rows); part < parts; part++) {
            const int32_t end = next_places[expert] + start_of_part(part + 1, parts, takers[expert]);
            round->groups[round->num_groups++] = (Group){expert, place, end - place};
            round->largest_group = max(round->largest_group, end - place);
            place = end;
        }
    }
    for (int64_t i = 0; i < num_choices; i++) {
        Choice *choice = &round->choices[i];
        choice->place = next_places[choice->expert]++;
        round->sources[choice->place] = round->first_token + i / op->num_chosen;
    }
}

// One stack's matmul, for every group. Row p of its product is place p's.
typedef struct {
    const Round *round;
    Linear first_expert;
    const int32_t *sources;  // null: the rows of x are places too
    int64_t most_bands, strips, expert_bytes;
} Stack;

// The block points to `linear`, which this fills.
INLINE Block block_of_group(const Stack *stack, const Group *group, Linear *linear) {
    *linear = stack->first_expert;
    Matrix *matrix = &linear->matrix;
    matrix->data += group->expert * stack->expert_bytes;
    if (matrix->bias) matrix->bias += group->expert * matrix->width * (matrix->gated ? 2 : 1);
    Block block = block_of(linear, group->first_place, group->rows);
    linear->workspace += group->first_place * block.row_bytes;
    block.sources = stack->sources;
    return block;
}

static void arrange_item(const void *context, int64_t item, Thread thread) {
    (void)thread;
    const Stack *stack = context;
    Linear linear;
    const Block block = block_of_group(stack, &stack->round->groups[item / stack->most_bands], &linear);
    if (item % stack->most_bands < block.bands) arrange_band(&block, item % stack->most_bands);
}

static void multiply_item(const void *context, int64_t item, Thread thread) {
    (void)thread;
    const Stack *stack = context;
    const int64_t index = item / stack->strips, strip = item % stack->strips;
    const Group *group = &stack->round->groups[index];
    Linear linear;
    Block block = block_of_group(stack, group, &linear);
    // The last strip prefetches the first of the next group, and not of an expert that nobody chose.
    if (strip == stack->strips - 1 && index + 1 < stack->round->num_groups)
        block.to_next_strip += (group[1].expert - group->expert - 1) * stack->expert_bytes;
    for (int64_t band = 0; band < block.bands; band++) multiply_strip(&block, band, strip);
}

// All of x is in bands before any product is written, so they may share their memory.
static void multiply_stack(Pool *pool, const Round *round, Linear linear, const int32_t *sources) {
    linear.workspace = round->op->bands;
    linear.out = round->op->products;
    const Matrix *matrix = &linear.matrix;
    const int64_t most_bands = count_bands(matrix, round->largest_group), strips = count_strips(matrix);
    const Stack stack = {round, linear, sources, most_bands, strips, strips * STRIP * any_panel_bytes(matrix)};
    parallel_for(pool, round->num_groups * most_bands, arrange_item, &stack);
    parallel_for(pool, round->num_groups * strips, multiply_item, &stack);
}

static void combine(const void *context, int64_t token, Thread thread) {
    (void)thread;
    const Round *round = context;
    const MixExperts *op = round->op;
    const int64_t size = op->down.width;
    const Choice *chosen = round->choices + token * op->num_chosen, *end = chosen + op->num_chosen;
    float *out = op->out + (round->first_token + token) * size;
    for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
        floats sum = {0};
        for (const Choice *choice = chosen; choice < end; choice++)
            sum = multiply_add(splat(choice->weight), load_first(op->products + choice->place * size + i, left), sum);
        store_first(out + i, op->accumulate ? sum + load_first(out + i, left) : sum, left);
    }
}

void op_mix_experts(Pool *pool, const void *arguments, int64_t rows) {
    const MixExperts *op = arguments;
    const Linear up = {.x = op->x, .norm = op->norm, .matrix = op->up, .activation = op->activation};
    const Linear down = {.x = op->products, .matrix = op->down};
    Round round = {.op = op, .choices = (Choice *)op->choices, .sources = op->sources, .groups = (Group *)op->groups};
    for (int64_t index = 0, rounds = divide_up(rows, op->workspace_tokens); index < rounds; index++) {
        round.first_token = start_of_part(index, rounds, rows);
        round.tokens = start_of_part(index + 1, rounds, rows) - round.first_token;
        parallel_for(pool, round.tokens, choose, &round);
        sort_into_groups(&round);
        multiply_stack(pool, &round, up, round.sources);
        multiply_stack(pool, &round, down, NULL);
        parallel_for(pool, round.tokens, combine, &round);
    }
}
