// Which expert a block of matmul.cu works for, and on which tokens. triton/experts/ says what a pair is.
//
//   EXPERTS   in the stack, or 0 for an ordinary matrix
//   CHOSEN    by each token; at most 16
//
// With few tokens nothing need be sorted. The grid has a layer of blocks for each expert or, if those are fewer, for
// each pair; then an expert's first pair does the work of all its pairs.

struct Share {
  int expert = 0;
  u32 takers = ~0u;  // a bit for each token; none if the block has no work
  u64 places = 0;    // the expert's place among each token's, in 4 bits

  __device__ bool has(int token) const { return !EXPERTS || takers >> token & 1; }
  __device__ int y_row(int token) const { return EXPERTS ? token * CHOSEN + (int)(places >> 4 * token & 15) : token; }
  __device__ int x_row(int token) const { return GATED ? token : y_row(token); }  // the gated matrix is the first
};

// One warp looks: thousands of blocks read the same few bytes, and L2 serves them one request at a time.
__device__ inline Share find_share(const int* chosen, int tokens) {
#if EXPERTS
  __shared__ uint4 found;
  if (threadIdx.x < 32) {
    const bool by_pair = gridDim.y < EXPERTS;
    const int expert = by_pair ? __ldcg(chosen + blockIdx.y) : blockIdx.y;
    u32 takers = 0;
    u64 places = 0;
    for (int pair = threadIdx.x; pair < tokens * CHOSEN; pair += 32)
      if (__ldcg(chosen + pair) == expert) takers |= 1 << pair / CHOSEN, places |= (u64)(pair % CHOSEN) << pair / CHOSEN * 4;
    takers = __reduce_or_sync(~0u, takers);
    if (expert < 0 || (by_pair && __ffs(takers) - 1 != blockIdx.y / CHOSEN)) takers = 0;
    found = {(u32)expert, takers, __reduce_or_sync(~0u, (u32)places), __reduce_or_sync(~0u, (u32)(places >> 32))};
  }
  __syncthreads();
  return {(int)found.x, found.y, (u64)found.w << 32 | found.z};
#else
  return {};
#endif
}
