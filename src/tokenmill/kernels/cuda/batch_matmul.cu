// y = x W^T for a quantised W and tens to hundreds of tokens of bf16 or fp16. Needs sm_80.
//
// Weights are decoded straight into the tensor cores' left operand, which lives in registers; the tokens are the right
// one, which a block shares in shared memory. With WGMMA, Hopper's asynchronous instruction multiplies one *slab* of 32
// inputs while the warps decode the next. Other cards use mma, whose operands and sums lie in the same registers.
//
// Blocks are (tile of tokens, tile of rows, part of the inputs), and y is [tokens, parts, outputs].
//
// batch_matmul.py defines:
//   WARPS, TILES      a warp has TILES tiles of 16 weight rows
//   TOKENS            to a block; a multiple of 64 with WGMMA, otherwise of 16
//   STAGES            steps that shared memory holds
//   BF16, FLOAT_OUT, WGMMA, DEPENDENT   0 or 1
//   BITS, FLOATS, GROUPS, ZEROS   as codes.cuh says
// Both sizes of W are multiples of 8.

constexpr int THREADS = 32 * WARPS, ROWS = 16 * TILES * WARPS;
constexpr int ROW_BYTES = STEP * BITS / 8, ROW_PITCH = ROW_BYTES + 16;  // so that a warp's reads miss each other's banks
// A stage holds x as [2][token][64 inputs] in wgmma's 128-byte swizzle; the codes; and scales, then zero points, as
// [group][row].
constexpr int CODES_AT = TOKENS * STEP * 2, TABLES_AT = CODES_AT + ROWS * ROW_PITCH, TABLES = GROUPS * (1 + ZEROS);
constexpr int STAGE_BYTES = (TABLES_AT + TABLES * ROWS * 2 + 1023) / 1024 * 1024;
constexpr int AHEAD = STAGES - 1 - WGMMA;  // wgmma may still be reading the step before this one

// Of 8 inputs, `chunk` being their place in the step.
__device__ inline int x_offset(int token, int chunk) { return (chunk / 8 * TOKENS + token) * 128 + (chunk % 8 ^ token % 8) * 16; }

// Runs `work` for the numbers below COUNT, which the block's threads share.
template <int COUNT, class Work>
__device__ inline void share(Work work) {
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS)
    if (first + THREADS <= COUNT || first + threadIdx.x < COUNT) work(first + threadIdx.x);
}

#if WGMMA
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
__device__ inline void wgmma(float* sums, const u32* w, u32 x) {
  const u64 descriptor = 1ull << 62 | 64ull << 32 | 1 << 16 | (x & 0x3ffff) >> 4;  // swizzled; 8 tokens take 64 * 16 bytes
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,"
               "%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
               : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor));
}
#endif

// Adds a slab's products to the sums. With WGMMA, they and `w` are in use until the next call returns.
__device__ inline void multiply_slab(float (&sums)[TILES][TOKENS / 2], u32 (&w)[2][TILES][4], u32 stage, int slab) {
#if WGMMA
#pragma unroll
  for (int i = 0; i < 8 * TILES; i++) asm volatile("" : "+r"(w[i / 4 % 2][i / 8][i % 4]));  // decoded before the fence
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int half = 0; half < 2; half++)
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int token = 0; token < TOKENS; token += 64)
        wgmma(sums[tile] + token / 2, w[half][tile], stage + x_offset(token, 4 * slab + 2 * half));
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int token = 0; token < TOKENS; token += 8) {
    u32 x[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(stage + x_offset(token + lane % 8, 4 * slab + lane / 8)) : "memory");
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const u32* a = w[i / TILES][i % TILES];
      mma(sums[i % TILES] + token / 2, a[0], a[1], a[2], a[3], x[i / TILES * 2], x[i / TILES * 2 + 1]);
    }
  }
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
matmul(const half_bits* x, const char* weights, const half_bits* scales, const half_bits* zeros, const float* row_scales,
       void* y, int tokens, int outputs, int inputs) {
  extern __shared__ __align__(1024) char shared[];
  // A lane has rows `g` and `g + 8` of each tile. They stand for outputs 2g and 2g + 1, which it can store at once.
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_token = blockIdx.x * TOKENS, first_row = blockIdx.y * ROWS, all_steps = (inputs + STEP - 1) / STEP;
  const int first_step = blockIdx.z * all_steps / gridDim.z, steps = (blockIdx.z + 1) * all_steps / gridDim.z - first_step;
  auto stage_of = [&](int step) { return (u32)__cvta_generic_to_shared(shared) + step % STAGES * STAGE_BYTES; };

  // Rows and tokens past the end repeat the last, and are never stored.
  auto fetch_weights = [&](int step) {
    if (step >= steps) return;
    share<ROWS * ROW_BYTES / 16>([&](int i) {
      const int row = i / (ROW_BYTES / 16), offset = i % (ROW_BYTES / 16) * 16;
      const size_t place = (size_t)min(first_row + row, outputs - 1) * all_steps + first_step + step;
      const int tile_row = row / 16 * 16 + row % 2 * 8 + row % 16 / 2;
      copy_async(stage_of(step) + CODES_AT + tile_row * ROW_PITCH + offset, weights + place * ROW_BYTES + offset);
    });
    share<TABLES * ROWS / 8>([&](int i) {
      const int table = i / (ROWS / 8), group = (first_step + step) * GROUPS + table % max(GROUPS, 1);
      const int row = min(first_row + i % (ROWS / 8) * 8, outputs - 8);
      copy_async(stage_of(step) + TABLES_AT + i * 16, (table < GROUPS ? scales : zeros) + group * outputs + row);
    });
  };
  auto fetch_x = [&](int step) {
    if (step < steps)
      share<TOKENS * STEP / 8>([&](int i) {
        const int token = i / 16, input = (first_step + step) * STEP + i % 16 * 8;
        const half_bits* row = x + (size_t)min(first_token + token, tokens - 1) * inputs;
        copy_async(stage_of(step) + x_offset(token, i % 16), row + min(input, inputs - 8), input < inputs);
      });
    commit_copies();
  };

  release_next();
#pragma unroll
  for (int step = 0; step < AHEAD; step++) fetch_weights(step);
  await_inputs();
#pragma unroll
  for (int step = 0; step < AHEAD; step++) fetch_x(step);

  float sums[TILES][TOKENS / 2] = {};
  __builtin_assume(steps > 0);  // with a way around the loop, the assembler would wait after every wgmma
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    await_copies<AHEAD - 1>();
    if (WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    const char* stage = shared + step % STAGES * STAGE_BYTES;
#pragma unroll
    for (int slab = 0; slab < 4; slab++) {
      u32 w[2][TILES][4];
#pragma unroll
      for (int i = 0; i < 8 * TILES; i++) {
        const int tile = i / 8, half = i / 4 % 2, second_row = i % 2, input = half * 16 + i / 2 % 2 * 8;  // and 2t
        const int row = (warp * TILES + tile) * 16, group = (slab * 32 + input) * GROUPS / STEP;
        const char* codes = stage + CODES_AT + (row + second_row * 8 + g) * ROW_PITCH;
        const u32 bits = BITS == 4 ? ((const u32*)codes)[input / 2 + t] : ((const half_bits*)codes)[slab * 16 + input / 2 + t];
        auto entry = [&](int table) {
          return __byte_perm(((const u32*)(stage + TABLES_AT))[(table * ROWS + row) / 2 + g], 0, second_row ? 0x3232 : 0x1010);
        };
        w[half][tile][i % 4] = decode(bits, BITS == 4 ? slab : 0, GROUPS ? entry(group) : 0, ZEROS ? entry(GROUPS + group) : 0);
      }
      multiply_slab(sums, w, stage_of(step), slab);
      if (slab == 0) fetch_weights(step + AHEAD);
      if (slab == 1) fetch_x(step + AHEAD);
    }
  }
  if (WGMMA) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");

#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    const int output = first_row + (warp * TILES + tile) * 16 + 2 * g;
    const float2 scale = *(const float2*)(row_scales + min(output, outputs - 2));
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) {
      float* pair = sums[tile] + i / 2 * 4 + i % 2;
      asm volatile("" : "+f"(pair[0]), "+f"(pair[2]));  // read after the wait
      const int token = first_token + i / 2 * 8 + 2 * t + i % 2;
      const size_t at = (((size_t)token * gridDim.z + blockIdx.z) * outputs + output) / 2;
      if (token >= tokens || output >= outputs) continue;
      if (FLOAT_OUT) ((float2*)y)[at] = make_float2(pair[0] * scale.x, pair[2] * scale.y);
      else ((u32*)y)[at] = narrow_pair(pair[0] * scale.x, pair[2] * scale.y);
    }
  }
}
