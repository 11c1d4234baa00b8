// Causal attention for the prompts of a long step, in place on their queries. Needs sm_90a.
//
// It computes what triton/attention/prefill.py does, from the same list of tiles, and keeps the tensor cores busier.
// One warp has keys and values copied into a ring. Two warpgroups, with 64 rows of queries each, take turns: while one
// multiplies, the other exponentiates. Each also has the product with one tile's values running during the next
// tile's softmax.
//
// prefill.py defines:
//   KV_HEADS, GROUP, BLOCK   as in the Triton kernels
//   SIZE                     of a head: 64 or 128
//   BOX                      keys in one copy; it divides BLOCK and TILE
//   STAGES                   tiles of keys, and of values, that the ring holds
//   MANTISSA                 of an FP8 cache, or 0. A whole warpgroup widens such a cache to fp16 on its way to the ring.
//   BF16                     whether the products are in bf16, and BF16_HEADS whether the queries and results are
//   DEPENDENT, and the function wgmma

constexpr int ROWS = 128, TILE = 128, WORKERS = 256;
constexpr int HALF_BYTES = TILE * 128, TILE_BYTES = SIZE / 64 * HALF_BYTES;  // a tile is [SIZE / 64][key][64 channels]
constexpr float NO_SCORE = -1e30f, LOG2_E = 1.44269504f;

struct Runs {
  const int4* work;
  const int *starts, *context_lengths, *table_starts, *block_table;
  int num_items;
};

struct Item {
  int kv_head, first_token, num_tokens, length, first_row, tiles;
  const int* blocks;
  __device__ int cache_row(int position) const { return (blocks[position / BLOCK] * KV_HEADS + kv_head) * BLOCK + position % BLOCK; }
};

// Blocks go through the list in a zigzag, which evens out the falling sizes of a prompt's tiles.
__device__ inline bool find_item(Item& item, const Runs& runs, int turn) {
  const int index = turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (index >= runs.num_items * KV_HEADS) return false;
  const int4 entry = runs.work[index / KV_HEADS];
  if (entry.z == 0) return false;
  item.kv_head = index % KV_HEADS;
  item.first_token = runs.starts[entry.x];
  item.num_tokens = runs.starts[entry.x + 1] - item.first_token;
  item.length = runs.context_lengths[entry.x];
  item.blocks = runs.block_table + runs.table_starts[entry.x];
  item.first_row = ((item.num_tokens * GROUP - 1) / ROWS - entry.y) * ROWS;
  const int last_token = min((item.first_row + ROWS - 1) / GROUP, item.num_tokens - 1);
  item.tiles = (item.length - item.num_tokens + last_token) / TILE + 1;
  return true;
}

// Its slots take keys and values in turn: those of a block's n-th tile are pieces 2n and 2n + 1.
struct Ring {
  u32 start;
  __device__ u32 slot(u32 piece) const { return start + piece % (2 * STAGES) * TILE_BYTES; }
  __device__ u32 filled(u32 piece) const { return start + 2 * STAGES * TILE_BYTES + piece % (2 * STAGES) * 16; }
  __device__ u32 drained(u32 piece) const { return filled(piece) + 8; }
  __device__ void await_filled(u32 piece) const {
    await_phase(filled(piece), piece / (2 * STAGES));
    if (MANTISSA) publish_stores();  // in the threads that widen, this would wait for their loads of the next piece
  }
  __device__ void await_drained(u32 piece) const { await_phase(drained(piece), piece / (2 * STAGES) - 1); }
  __device__ void give_back(u32 piece) const {
    if (threadIdx.x % 32 == 0) arrive(drained(piece));
  }
};

__device__ inline void fetch(const Ring ring, const Runs& runs, const TensorMap& keys, const TensorMap& values) {
  const int lane = threadIdx.x % 32, first_key = lane / (SIZE / 64) * BOX, half = lane % (SIZE / 64);
  Item item;
  for (u32 turn = 0, piece = 0; find_item(item, runs, turn); turn++)
    for (int tile = 0; tile < item.tiles; tile++) {
      const int position = tile * TILE + first_key;
      const int row = position < item.length ? item.cache_row(position) : -BOX;  // outside the cache are zeros
#pragma unroll
      for (int i = 0; i < 2; i++, piece++) {
        ring.await_drained(piece);
        if (lane == 0) expect_bytes(ring.filled(piece), TILE_BYTES);
        __syncwarp();
        const u32 to = ring.slot(piece) + half * HALF_BYTES + first_key * 128;
        if (first_key < TILE) copy_box(to, i ? values : keys, row, half * 64, ring.filled(piece));
      }
    }
}

__device__ inline u32 widen_pair(unsigned short codes) {
  u32 pair;
  if (MANTISSA == 3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// A thread has 8 channels of every STRIDE-th key. It loads each again for the next piece as soon as it has widened it.
__device__ inline void fetch_and_widen(const Ring ring, const Runs& runs, const uint2* keys, const uint2* values) {
  constexpr int STRIDE = 128 / (SIZE / 8), LOADS = TILE / STRIDE;
  const int own = threadIdx.x % 128, first_key = own / (SIZE / 8), chunk = own % (SIZE / 8), lane = threadIdx.x % 32;
  const u32 place = chunk / 8 * HALF_BYTES + first_key * 128 + (chunk % 8 ^ first_key % 8) * 16;
  Item item;
  for (u32 turn = 0, piece = 0; find_item(item, runs, turn); turn++) {
    uint2 codes[LOADS];
    int rows = 0;  // each lane looks up one box of a tile, a piece ahead
#pragma unroll 1
    for (int next = 0; next <= 2 * item.tiles; next++) {
      const int keys_left = item.length - next / 2 * TILE, position = next / 2 * TILE + lane * BOX;
      if (next == 0) rows = position < item.length ? item.cache_row(position) : 0;
      const int rows_now = rows;
      if (next % 2) rows = position + TILE < item.length ? item.cache_row(position + TILE) : 0;
      if (next) ring.await_drained(piece);
      const uint2* from;
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        if (next)
          asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" :: "r"(ring.slot(piece) + place + i * STRIDE * 128),
                       "r"(widen_pair(codes[i].x)), "r"(widen_pair(codes[i].x >> 16)),
                       "r"(widen_pair(codes[i].y)), "r"(widen_pair(codes[i].y >> 16)));
        if (i * STRIDE % BOX == 0)
          from = (next % 2 ? values : keys) + (size_t)__shfl_sync(~0u, rows_now, i * STRIDE / BOX) * (SIZE / 8) + own;
        codes[i] = i * STRIDE + first_key < keys_left && next < 2 * item.tiles ? from[i * STRIDE % BOX * (SIZE / 8)] : uint2{};
      }
      if (next) arrive(ring.filled(piece++));
    }
  }
}

__device__ inline u32 to_operand(u32 pair) {
  return BF16 == BF16_HEADS ? pair : narrow_pair(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
}

__device__ inline u32 to_result(float low, float high) {
  u32 pair = narrow_pair(low, high);
  if (BF16_HEADS) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float exp2_of(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// In wgmma's layout, the i-th number of a thread is in its row i / 2 % 2, and in column i / 4 * 8 + i % 2 + 2 * t.
struct Softmax {
  float top[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, shrink[2];

  // Turns scores into weights. A row sees the columns up to `last[row]`, counted from the thread's first.
  __device__ void take(float (&scores)[TILE / 2], float scale, bool is_masked, const int (&last)[2]) {
    if (is_masked) {
#pragma unroll
      for (int i = 0; i < TILE / 2; i++)
        if (i / 4 * 8 + i % 2 > last[i / 2 % 2]) scores[i] = __int_as_float(0xff800000);
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float highest = scores[2 * row];
#pragma unroll
      for (int i = 1; i < TILE / 4; i++) highest = fmaxf(highest, scores[i / 2 * 4 + 2 * row + i % 2]);
      for (int distance = 1; distance < 4; distance *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
      highest = fmaxf(top[row], highest * scale);
      shrink[row] = exp2_of(top[row] - highest);
      top[row] = highest, total[row] *= shrink[row];
    }
#pragma unroll
    for (int i = 0; i < TILE / 2; i++) total[i / 2 % 2] += scores[i] = exp2_of(scores[i] * scale - top[i / 2 % 2]);
  }
};

__device__ inline void attend(const Ring ring, const Runs& runs, u32* queries, const float* sinks, float scale, float value_scale) {
  const int side = __shfl_sync(~0u, threadIdx.x / 128, 0), t = threadIdx.x % 4;
  auto await_turn = [&] { asm volatile("bar.sync %0, %1;" :: "r"(1 + side), "n"(WORKERS) : "memory"); };
  auto pass_turn = [&] { asm volatile("bar.arrive %0, %1;" :: "r"(2 - side), "n"(WORKERS) : "memory"); };
  if (side == 1) pass_turn();

  Item item;
  for (u32 turn = 0, piece = 0; find_item(item, runs, turn); turn++, piece += 2) {
    const int num_cached = item.length - item.num_tokens, seen_by_all = num_cached + item.first_row / GROUP + 1;
    u32 *heads[2], query[SIZE / 4], weights[TILE / 4];
    int last[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = item.first_row + threadIdx.x / 32 * 16 + i * 8 + threadIdx.x % 32 / 4;
      const size_t head = ((size_t)(item.first_token + row / GROUP) * KV_HEADS + item.kv_head) * GROUP + row % GROUP;
      heads[i] = row < item.num_tokens * GROUP ? queries + head * (SIZE / 2) + t : nullptr;
      last[i] = num_cached + row / GROUP - 2 * t;
    }
#pragma unroll
    for (int i = 0; i < SIZE / 4; i++) query[i] = to_operand(heads[i % 2] ? heads[i % 2][i / 2 * 4] : 0);

    float scores[TILE / 2], weighted[SIZE / 2] = {};
    Softmax softmax;
    auto start_scores = [&](u32 keys) {
      ring.await_filled(keys);
      await_turn();
      pin(scores), pin(query), begin_products();
      const u64 operand = operand_at(ring.slot(keys));
      wgmma<0, 0>(scores, query, operand);
#pragma unroll
      for (int k = 1; k < SIZE / 16; k++) wgmma<1, 0>(scores, query + 4 * k, operand + k / 4 * HALF_BYTES / 16 + k % 4 * 2);
      commit_products();
    };
    auto start_weighing = [&](u32 values) {
      pin(weighted), pin(weights), begin_products();
      const u64 operand = operand_at(ring.slot(values), HALF_BYTES);
#pragma unroll
      for (int k = 0; k < TILE / 16; k++) wgmma<1, 1>(weighted, weights + 4 * k, operand + k * 128);
      commit_products();
    };
    auto take_scores = [&](u32 keys, int tile) {
      pin(scores), ring.give_back(keys);
      softmax.take(scores, scale, (tile + 1) * TILE > seen_by_all, {last[0] - tile * TILE, last[1] - tile * TILE});
      pin(scores);
      ring.await_filled(keys + 1);  // here, its loop stops the assembler from moving the next wait above the softmax
    };
    auto prepare_weighing = [&] {
#pragma unroll
      for (int i = 0; i < SIZE / 2; i++) weighted[i] *= softmax.shrink[i / 2 % 2];
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) weights[i] = narrow_pair(scores[2 * i], scores[2 * i + 1]);
      pin(weighted), pin(weights);
    };

    start_scores(piece), pass_turn();
    await_products<0>(), take_scores(piece, 0), prepare_weighing();
#pragma unroll 1
    for (int tile = 1; tile < item.tiles; tile++, piece += 2) {
      start_scores(piece + 2), start_weighing(piece + 1), pass_turn();
      await_products<1>(), take_scores(piece + 2, tile);
      await_products<0>(), pin(weighted), pin(weights), ring.give_back(piece + 1), prepare_weighing();
    }

    // The slots after the last token may hold NaN, which a zero weight would not cancel.
    const int used = item.length - (item.tiles - 1) * TILE, unused = used < TILE ? -used & (BOX - 1) : 0;
    if (unused && !MANTISSA) {
      for (int i = threadIdx.x % 128; i < unused * SIZE / 8; i += 128) {
        const u32 at = ring.slot(piece + 1) + i / 8 % (SIZE / 64) * HALF_BYTES + (used + i / (SIZE / 8)) * 128 + i % 8 * 16;
        asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" :: "r"(at) : "memory");
      }
      publish_stores();
      asm volatile("bar.sync %0, 128;" :: "r"(3 + side) : "memory");
    }
    start_weighing(piece + 1);
    await_products<0>(), pin(weighted), ring.give_back(piece + 1);

#pragma unroll
    for (int row = 0; row < 2; row++) {
      float total = softmax.total[row];
      for (int distance = 1; distance < 4; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
      if (sinks && heads[row]) total += exp2_of(sinks[(heads[row] - queries) / (SIZE / 2) % (KV_HEADS * GROUP)] * LOG2_E - softmax.top[row]);
      const float factor = __fdividef(value_scale, total);
#pragma unroll
      for (int i = 0; i < SIZE / 8; i++)
        if (heads[row]) heads[row][4 * i] = to_result(weighted[4 * i + 2 * row] * factor, weighted[4 * i + 2 * row + 1] * factor);
    }
  }
}

extern "C" __global__ void __launch_bounds__(WORKERS + 128, 1)
prefill(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map, const uint2* keys,
        const uint2* values, u32* queries, const int4* work, const int* starts, const int* context_lengths,
        const int* table_starts, const int* block_table, const float* sinks, int num_items, float scale,
        float value_scale) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring = {(u32)__cvta_generic_to_shared(shared)};
  const Runs runs = {work, starts, context_lengths, table_starts, block_table, num_items};
  if (threadIdx.x < 2 * STAGES)
    set_up_barrier(ring.filled(threadIdx.x), MANTISSA ? 128 : 1), set_up_barrier(ring.drained(threadIdx.x), WORKERS / 32);
  publish_barriers();
  __syncthreads();
  await_inputs();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= WORKERS / 32) {  // the warpgroup that fetches lends its registers to the other two
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(MANTISSA ? 56 : 40));
    if (MANTISSA) fetch_and_widen(ring, runs, keys, values);
    else if (warp == WORKERS / 32) fetch(ring, runs, key_map, value_map);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MANTISSA ? 224 : 232));
    attend(ring, runs, queries, sinks, scale, value_scale);
  }
}
