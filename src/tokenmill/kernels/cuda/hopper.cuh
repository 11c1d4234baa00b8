// What only sm_90a has: copies of whole tiles, the barriers that count their bytes, clusters of blocks, and wgmma.

struct alignas(64) TensorMap { char opaque[128]; };

__device__ inline void set_up_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals));
}

__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Makes the stores to shared memory that this thread has seen visible to wgmma.
__device__ inline void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Arrives, and holds the phase open until copies have brought this many bytes.
__device__ inline void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Phases count from 0. Only the parity of `phase` matters, so it must be the current one or the one before.
__device__ inline void await_phase(u32 barrier, int phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :: "r"(barrier), "r"(phase & 1) : "memory");
}

// The same place in the shared memory of another block of the cluster.
__device__ inline u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

constexpr u64 EVICT_NORMALLY = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

// A box of a matrix, in the 128-byte swizzle. What lies outside the matrix arrives as zeros.
__device__ inline void copy_box(u32 to, const TensorMap& map, int row, int column, u32 barrier, u64 policy = EVICT_NORMALLY) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy) : "memory");
}

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// How wgmma finds an operand of swizzled rows of 128 bytes, of which 8 take 1,024. A transposed one has its next 64
// columns `pitch` bytes on. Adding 1 to the result moves it by 16 bytes.
__device__ inline u64 operand_at(u32 address, u32 pitch = 16) {
  return 1ull << 62 | 64ull << 32 | pitch / 16 << 16 | (address & 0x3ffff) / 16;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
__device__ inline void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(UNFINISHED) : "memory"); }

// Keeps the compiler from moving a use of these registers across the neighbouring fence or wait.
template <int COUNT>
__device__ inline void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i]));
}

template <int COUNT>
__device__ inline void pin(u32 (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i]));
}
