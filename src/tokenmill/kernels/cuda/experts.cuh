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

__device__ inline Share find_share(const int* chosen, int tokens) {
  Share share;
#if EXPERTS
  const int token = threadIdx.x % 32;
  const bool by_pair = gridDim.y < EXPERTS;
  share.expert = by_pair ? __ldcg(chosen + blockIdx.y) : blockIdx.y;
  int place = -1;
#pragma unroll
  for (int i = 0; i < CHOSEN; i++)
    if (__ldcg(chosen + min(token, tokens - 1) * CHOSEN + i) == share.expert && token < tokens) place = i;
  share.takers = __ballot_sync(~0u, place >= 0);
  const u64 own = place < 0 ? 0 : (u64)place << 4 * token;
  share.places = __reduce_or_sync(~0u, (u32)own) | (u64)__reduce_or_sync(~0u, (u32)(own >> 32)) << 32;
  if (share.expert < 0 || (by_pair && __ffs(share.takers) - 1 != blockIdx.y / CHOSEN)) share.takers = 0;
#endif
  return share;
}
