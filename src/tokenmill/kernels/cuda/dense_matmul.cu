// y = activation(x W^T + bias) (+ y), for bf16 or fp16 weights and any number of tokens. Needs sm_90a.
//
// One thread has tiles of W and x copied into a ring, and two warpgroups multiply them. W is wgmma's left operand, so
// that the tokens may be any multiple of 8. The ring is filled with weights before the wait for x.
//
// The blocks of a cluster take PARTS of the inputs, and sum their products in order through shared memory. A token's
// result therefore depends on PARTS, and on nothing else here.
//
// dense_matmul.py defines:
//   TOKENS   to a block, which has 64 weight rows for each warpgroup
//   STAGES   slabs of 64 inputs that the ring holds
//   BURST    slabs that are fetched together, for longer runs of each row
//   BF16, BIAS, GATED, RESIDUAL, FLOAT_OUT, DEPENDENT   0 or 1
//   ACTIVATION, PARTS, and the function wgmma
// The inputs are a multiple of 8, and the columns of y of 4.

constexpr int SLAB = 64, ROWS = 128, WORKERS = 256;
constexpr int BLOCK_COLUMNS = GATED ? ROWS / 2 : ROWS;  // a gated block has its gates, then their values
constexpr int X_AT = ROWS * SLAB * 2, STAGE_BYTES = X_AT + TOKENS * SLAB * 2;
constexpr int PITCH = ROWS + 4;  // of a token's sums, so that a warp's stores miss each other's banks
constexpr int BARRIERS_AT = STAGES * STAGE_BYTES > TOKENS * PITCH * 4 ? STAGES * STAGE_BYTES : TOKENS * PITCH * 4;

struct Four {
  float at[4];
};

__device__ inline Four widen(uint2 bits) {
  return {widen(bits.x), widen(bits.x >> 16), widen(bits.y), widen(bits.y >> 16)};
}

__device__ inline Four sum_of_parts(u32 address) {
  Four sum;
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    Four next;
    asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(next.at[0]), "=f"(next.at[1]), "=f"(next.at[2]), "=f"(next.at[3])
                 : "r"(PARTS > 1 ? in_block(address, part) : address));
#pragma unroll
    for (int i = 0; i < 4; i++) sum.at[i] = part ? sum.at[i] + next.at[i] : next.at[i];
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(WORKERS + 32, TOKENS <= 128 ? 2 : 1)
matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights, const half_bits* biases, void* y,
       int tokens, int columns, int inputs) {
  extern __shared__ __align__(1024) float shared[];
  const u32 ring = (u32)__cvta_generic_to_shared(shared);
  auto stage_of = [&](int slab) { return ring + slab % STAGES * STAGE_BYTES; };
  auto filled = [&](int slab) { return ring + BARRIERS_AT + slab % STAGES * 8; };
  auto drained = [&](int slab) { return filled(slab) + STAGES * 8; };

  // Blocks that run together share a few tiles of tokens, and a few of weights.
  const int part = blockIdx.x % PARTS;
  const int first_token = (blockIdx.z * gridDim.x + blockIdx.x) / PARTS * TOKENS;
  const int first_column = blockIdx.y * BLOCK_COLUMNS;
  const int all_slabs = (inputs + SLAB - 1) / SLAB, first_slab = part * all_slabs / PARTS;
  const int slabs = (part + 1) * all_slabs / PARTS - first_slab;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (first_token >= tokens) return;

  release_next();
  if (threadIdx.x == WORKERS) {
    prefetch_map(weights), prefetch_map(x);
    for (int slab = 0; slab < STAGES; slab++) set_up_barrier(filled(slab), 1), set_up_barrier(drained(slab), WORKERS / 32);
    publish_barriers();
  }
  __syncthreads();

  if (warp == WORKERS / 32) {
    const u64 policy = tokens <= TOKENS ? EVICT_FIRST : EVICT_NORMALLY;
    auto fetch_weights = [&](int slab, int half) {
      if (half == 0) expect_bytes(filled(slab), STAGE_BYTES);
      const int row = first_column + half * (GATED ? columns : ROWS / 2);
      copy_box(stage_of(slab) + half * X_AT / 2, weights, row, (first_slab + slab) * SLAB, filled(slab), policy);
    };
    auto fetch_x = [&](int slab) { copy_box(stage_of(slab) + X_AT, x, first_token, (first_slab + slab) * SLAB, filled(slab)); };
    if (lane == 0)
      for (int first = 0, end = min(STAGES, slabs); first < slabs; first = end, end = min(end + BURST, slabs)) {
        if (first) await_phase(drained(end - 1), (end - 1) / STAGES - 1);
        for (int half = 0; half < 2; half++)
          for (int slab = first; slab < end; slab++) fetch_weights(slab, half);
        if (!first) await_inputs();
        for (int slab = first; slab < end; slab++) fetch_x(slab);
      }
    __syncwarp();
    if (PARTS > 1) meet_cluster(), meet_cluster();  // as the workers do below
    return;
  }

  await_inputs();
  float sums[TOKENS / 2] = {};
#pragma unroll 1
  for (int slab = 0; slab < slabs; slab++) {
    await_phase(filled(slab), slab / STAGES);
    const u64 own_weights = operand_at(stage_of(slab) + warp / 4 * X_AT / 2), all_x = operand_at(stage_of(slab) + X_AT);
    pin(sums), begin_products();
#pragma unroll
    for (int k = 0; k < SLAB / 16; k++) wgmma(sums, own_weights + 2 * k, all_x + 2 * k);
    commit_products();
    await_products<0>(), pin(sums);  // meanwhile the other warpgroup has the tensor cores
    if (lane == 0) arrive(drained(slab));
  }

  // The sums take the place of the drained ring, as [token][PITCH].
  auto meet_workers = [] { asm volatile("bar.sync 1, %0;" :: "n"(WORKERS) : "memory"); };
  meet_workers();
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++)
    shared[(i / 4 * 8 + lane % 4 * 2 + i % 2) * PITCH + warp * 16 + i / 2 % 2 * 8 + lane / 4] = sums[i];

  // Each part finishes every PARTS-th token, and a thread four columns of some of those.
  constexpr int STRIDE = PARTS * WORKERS / (BLOCK_COLUMNS / 4), TURNS = (TOKENS + STRIDE - 1) / STRIDE;
  const int own = threadIdx.x % (BLOCK_COLUMNS / 4) * 4, column = first_column + own;
  const int own_token = threadIdx.x / (BLOCK_COLUMNS / 4) * PARTS + part;
  const int live_tokens = column < columns ? min(TOKENS, tokens - first_token) : 0;
  auto place = [&](int token) { return ((size_t)(first_token + token) * columns + column) / 4; };
  const Four bias = widen(BIAS && live_tokens ? *(const uint2*)(biases + column) : uint2{});
  const Four value_bias = widen(BIAS && GATED && live_tokens ? *(const uint2*)(biases + columns + column) : uint2{});
  uint2 residuals[TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++)
    if (RESIDUAL && own_token + turn * STRIDE < live_tokens) residuals[turn] = ((uint2*)y)[place(own_token + turn * STRIDE)];
  PARTS > 1 ? meet_cluster() : meet_workers();
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const int token = own_token + turn * STRIDE;
    const u32 address = ring + (min(token, TOKENS - 1) * PITCH + own) * 4;
    Four result = sum_of_parts(address);
    const Four values = GATED ? sum_of_parts(address + BLOCK_COLUMNS * 4) : Four{};
    const Four residual = widen(residuals[turn]);
    float* out = result.at;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      out[i] = ACTIVATION(BIAS ? out[i] + bias.at[i] : out[i]);
      if (GATED) out[i] *= BIAS ? values.at[i] + value_bias.at[i] : values.at[i];
      if (RESIDUAL) out[i] = __fadd_rn(out[i], residual.at[i]);
    }
    if (token >= live_tokens) continue;
    if (FLOAT_OUT) ((float4*)y)[place(token)] = make_float4(out[0], out[1], out[2], out[3]);
    else ((uint2*)y)[place(token)] = make_uint2(narrow_pair(out[0], out[1]), narrow_pair(out[2], out[3]));
  }
  if (PARTS > 1) meet_cluster();  // a block's shared memory must outlive its readers
}
