// y = activation(rms_norm(x) W^T + bias) (+ y), for up to 16 tokens of bf16 or fp16. Needs sm_80.
//
// Such a matmul is all weight traffic, and the gaps between kernels cost as much as the kernels. So each lane streams
// its own weight fragments through a private ring in shared memory, with no block-wide barrier in the loop, and fills
// the ring before it waits for the kernel that produces x.
//
// The weights are the 16 x 16 operand of mma.m16n8k16 and the tokens its 8 columns, and the slices of the inputs
// are summed in a fixed order: in one version, a token's result does not depend on its neighbours.
//
// matmul.py defines:
//   OUTPUTS, INPUTS   the shape of W, row-major; INPUTS is a multiple of 8
//   OCTETS            1 for up to 8 tokens, 2 for up to 16
//   TILES             tiles of 16 weight rows to a block
//   WARPS             warps to a block, each with its own slice of the inputs
//   DEPTH             ring slots to a warp, each for 128 inputs
//   AHEAD             further bytes of each row to bring into L2 before the wait
//   BF16, NORM, BIAS, GATED, RESIDUAL, FLOAT_OUT, DEPENDENT   0 or 1
//   ACTIVATION        as activations.cuh says
//   BITS, FLOATS, GROUPS, ZEROS   as codes.cuh says; with GROUPS, the columns of y are a multiple of 8
//   EXPERTS, CHOSEN   as experts.cuh says; W is then one expert's part of a stack

constexpr int STEPS = (INPUTS + STEP * WARPS - 1) / (STEP * WARPS);
constexpr bool WHOLE_STEPS = INPUTS % (STEP * WARPS) == 0;
constexpr int PADDED = BITS == 16 ? INPUTS : (INPUTS + STEP - 1) / STEP * STEP;  // weights to a row of W
constexpr int LOADS = BITS / 4;                                     // of 16 bytes, for a lane's share of a row's step
constexpr int CODE_BYTES = 16 * STEP * BITS / 8;
constexpr int TILE_BYTES = CODE_BYTES + GROUPS * (1 + ZEROS) * 32;  // then scales and zero points, as [group][row]
constexpr int SLOT_BYTES = TILES * TILE_BYTES + NORM * STEP * 2;    // weights, then the norm's gains
constexpr int COLUMNS = GATED ? OUTPUTS / 2 : OUTPUTS;              // of y
constexpr int TILE_COLUMNS = GATED ? 8 : 16;                        // a gated tile is 8 gates, then their 8 values
constexpr int BLOCK_COLUMNS = TILES * TILE_COLUMNS;
constexpr int PITCH = 16 * TILES + 4;                               // a token's sums, then its sum of squares

// Where a step has one scale, that goes on the step's sum and not on each weight. 4-bit integers are then not even
// centred: they are multiplied as BASE + code, and the sum of x takes the excess away. Two octets would run out of
// registers.
constexpr bool SCALES_SUMS = GROUPS == 1 && OCTETS == 1, CENTRES_SUMS = SCALES_SUMS && BITS == 4 && !FLOATS;

// Starts copying the 16 bytes at `offset` in an array, or zeros if they lie beyond the end of a row.
__device__ inline void copy_from(u32 to, const void* array, int offset, bool is_in_row) {
  const bool inside = WHOLE_STEPS || is_in_row;
  copy_async(to, (const char*)array + (inside ? offset : 0), inside);
}

__device__ inline void read_shared(u32* to, u32 from) {
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
}

__device__ inline void read_global(u32* to, const half_bits* from) {
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from) : "memory");
}

// The row of W behind row `row` of a tile. Rows past the end repeat the last, and are never stored.
__device__ inline int weight_row(int tile, int row, int count = 1) {
  return min(tile * TILE_COLUMNS + row % TILE_COLUMNS, COLUMNS - count) + row / TILE_COLUMNS * COLUMNS;
}

// Where in a step a lane's `piece` of 8 inputs begins. This is not mma's order, but it is the same for both operands,
// and makes every load 16 bytes.
__device__ inline int piece_start(int piece, int t) {
  return BITS == 8 ? piece / 2 * 64 + t * 16 + piece % 2 * 8 : piece * 32 + t * 8;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
matmul(const half_bits* x, const char* weights, const half_bits* scales, const half_bits* zeros, const float* row_scales,
       const half_bits* gains, const half_bits* biases, void* y, const int* chosen, int tokens, float eps) {
  extern __shared__ __align__(16) float shared[];
  // In mma's layout a lane holds weight rows `g` and `g + 8`, and token `g`, for a quarter of the inputs.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const u32 ring = (u32)__cvta_generic_to_shared(shared) + warp * DEPTH * SLOT_BYTES;

  // The experts' first matmul holds the second back until the choice is made, so that one may fetch before it waits.
  if (EXPERTS && GATED) await_inputs();
  release_next();
  const Share share = find_share(chosen, tokens);
  if (!share.takers) return await_inputs();
  const int first_row = share.expert * OUTPUTS;
  weights += (size_t)first_row * (PADDED * BITS / 8);
  scales += first_row, zeros += first_row, row_scales += first_row, biases += first_row;

  auto fetch_weights = [&](int step) {
    if (step < STEPS) {
      const int first = (step * WARPS + warp) * STEP;
      const u32 slot = ring + step % DEPTH * SLOT_BYTES;
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        const u32 to = slot + tile * TILE_BYTES + lane * 16;
#pragma unroll
        for (int load = 0; load < 2 * LOADS; load++) {
          const size_t row = weight_row(blockIdx.x * TILES + tile, load / LOADS * 8 + g);
          const int offset = first * BITS / 8 + load % LOADS * 64 + t * 16;
          copy_from(to + load * 512, weights + row * (PADDED * BITS / 8), offset, offset < PADDED * BITS / 8);
        }
        if (lane < 2 * GROUPS * (1 + ZEROS)) {  // each lane 8 rows of one group
          const int group = first / STEP * GROUPS + lane / 2 % max(GROUPS, 1);
          const int at = group * OUTPUTS * max(EXPERTS, 1) + weight_row(blockIdx.x * TILES + tile, lane % 2 * 8, 8);
          copy_from(to + CODE_BYTES, lane < 2 * GROUPS ? scales : zeros, 2 * at, first < PADDED);
        }
      }
      const int input = first + lane * 8;
      if (NORM && lane < 16) copy_from(slot + TILES * TILE_BYTES + lane * 16, gains, 2 * input, input < INPUTS);
    }
    commit_copies();
  };

  auto fetch_x = [&](int step, u32 (*to)[16]) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
      for (int piece = 0; piece < 4; piece++) {
        const int token = octet * 8 + g, input = (step * WARPS + warp) * STEP + piece_start(piece, t);
        u32* words = to[octet] + piece * 4;
        words[0] = words[1] = words[2] = words[3] = 0;
        if (token < tokens && share.has(token) && input < INPUTS) read_global(words, x + share.x_row(token) * INPUTS + input);
      }
  };

  float sums[TILES][OCTETS][4] = {}, squares[OCTETS][4] = {};
  auto multiply = [&](int step, u32 (*now)[16], u32 (*next)[16]) {
    fetch_x(step + 1, next);
    await_copies<DEPTH - 1>();
    const u32 slot = ring + step % DEPTH * SLOT_BYTES;
    if (NORM || GROUPS) __syncwarp();  // unlike the weights, the gains and scales were fetched by other lanes
    if (NORM) {
      // The norm's gain goes on here, and its scale on the sums at the end. The diagonal of x x^T gives the scale.
      u32 gain[16];
#pragma unroll
      for (int piece = 0; piece < 4; piece++)
        read_shared(gain + piece * 4, slot + TILES * TILE_BYTES + 2 * piece_start(piece, t));
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
        for (int i = 0; i < 16; i += 2) {
          u32* pair = now[octet] + i;
          mma(squares[octet], pair[0], 0, pair[1], 0, pair[0], pair[1]);
          pair[0] = multiply_pairs(pair[0], gain[i]), pair[1] = multiply_pairs(pair[1], gain[i + 1]);
        }
    }
    float x_sums[OCTETS][4] = {};
#pragma unroll
    for (int i = 0; i < 16 * OCTETS * CENTRES_SUMS; i += 2)
      mma(x_sums[i / 16], ONE, ONE, ONE, ONE, now[i / 16][i % 16], now[i / 16][i % 16 + 1]);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      u32 stored[8 * LOADS], w[32];
#pragma unroll
      for (int load = 0; load < 2 * LOADS; load++) read_shared(stored + load * 4, slot + tile * TILE_BYTES + load * 512 + lane * 16);
      const half_bits* table = (const half_bits*)__cvta_shared_to_generic(slot + tile * TILE_BYTES + CODE_BYTES);
#pragma unroll
      for (int piece = 0; piece < 8; piece++) {  // four of each row
        const bool lanes_differ = GROUPS > (BITS == 8 ? 2 : 4);
        const int at = piece_start(piece % 4, lanes_differ ? t : 0) * GROUPS / STEP * 16 + piece / 4 * 8 + g;
        const u32 scale = GROUPS ? twice(table[at]) : 0, zero = ZEROS ? twice(table[GROUPS * 16 + at]) : 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const u32 word = stored[BITS == 4 ? piece / 4 * 4 + i : (piece * 4 + i) * BITS / 16];
          const int which = BITS == 4 ? piece % 4 : i % 2;
          w[piece * 4 + i] = CENTRES_SUMS  ? nibbles_plus_base(word, which)
                             : SCALES_SUMS ? unscaled(word, which, zero)
                                           : decode(word, which, scale, zero);
        }
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        float group[4] = {};
        float* into = SCALES_SUMS ? group : sums[tile][octet];
#pragma unroll
        for (int i = 0; i < 16; i += 2) mma(into, w[i], w[16 + i], w[i + 1], w[17 + i], now[octet][i], now[octet][i + 1]);
#pragma unroll
        for (int i = 0; i < 4 * SCALES_SUMS; i++) {
          const int row = i / 2 * 8 + g;
          if (CENTRES_SUMS) group[i] -= (widen(BASE) + (ZEROS ? widen(table[16 + row]) : 8)) * x_sums[octet][i];
          sums[tile][octet][i] += group[i] * widen(table[row]);
        }
      }
    }
    if (NORM || GROUPS) __syncwarp();
    fetch_weights(step + DEPTH);
  };

#pragma unroll
  for (int step = 0; step < DEPTH; step++) fetch_weights(step);
  constexpr int ROW_BYTES = PADDED * BITS / 8, IN_RING = DEPTH * WARPS * STEP * BITS / 8;
  if (AHEAD && IN_RING < ROW_BYTES && threadIdx.x < 16 * TILES) {
    const size_t row = weight_row(blockIdx.x * TILES + threadIdx.x / 16, threadIdx.x % 16);
    prefetch(weights + row * ROW_BYTES + IN_RING, min(AHEAD, ROW_BYTES - IN_RING));
  }
  // At the end a thread finishes one column, for the tokens from `first_token` on in strides.
  constexpr int TOKEN_STRIDE = 32 * WARPS / BLOCK_COLUMNS;
  const int first_token = threadIdx.x / BLOCK_COLUMNS, own = threadIdx.x % BLOCK_COLUMNS;
  const int column = blockIdx.x * BLOCK_COLUMNS + own;
  const bool finishes = column < COLUMNS && first_token < tokens;
  const float bias = BIAS && finishes ? widen(biases[column]) : 0;
  const float value_bias = BIAS && GATED && finishes ? widen(biases[COLUMNS + column]) : 0;
  const float row_scale = BITS < 16 && finishes ? row_scales[column] : 1;
  const float value_row_scale = BITS < 16 && GATED && finishes ? row_scales[COLUMNS + column] : 1;
  await_inputs();

  u32 xs[2][OCTETS][16];
  fetch_x(0, xs[0]);
  half_bits* y16 = (half_bits*)y;
  const half_bits first_residual = RESIDUAL && finishes ? y16[first_token * COLUMNS + column] : 0;
#pragma unroll 1
  for (int step = 0; step + 1 < STEPS; step += 2) multiply(step, xs[0], xs[1]), multiply(step + 1, xs[1], xs[0]);
  if (STEPS % 2) multiply(STEPS - 1, xs[0], xs[1]);

  // The warps' sums meet in the memory of the drained rings, as [warp][token][PITCH].
  __syncthreads();
  float* mine = shared + warp * OCTETS * 8 * PITCH;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        mine[(octet * 8 + 2 * t + i % 2) * PITCH + tile * 16 + i / 2 * 8 + g] = sums[tile][octet][i];
    if (NORM && t == g / 2) mine[(octet * 8 + g) * PITCH + 16 * TILES] = g % 2 ? squares[octet][1] : squares[octet][0];
  }
  __syncthreads();

  if (!finishes) return;
  for (int token = first_token; token < tokens; token += TOKEN_STRIDE) {
    if (!share.has(token)) continue;
    auto total = [&](int place) {
      float sum = 0;
#pragma unroll
      for (int slice = 0; slice < WARPS; slice++) sum += shared[(slice * OCTETS * 8 + token) * PITCH + place];
      return sum;
    };
    const int row = own / TILE_COLUMNS * 16 + own % TILE_COLUMNS, at = share.y_row(token) * COLUMNS + column;
    const float scale = NORM ? rsqrtf(total(16 * TILES) / INPUTS + eps) : 1;
    float result = ACTIVATION(total(row) * row_scale * scale + bias);
    if (GATED) result *= gated_value<ACTIVATION>(total(row + 8) * value_row_scale * scale + value_bias);
    if (RESIDUAL) result += widen(token == first_token ? first_residual : y16[at]);
    if (FLOAT_OUT) ((float*)y)[at] = result;
    else y16[at] = narrow(result);
  }
}
