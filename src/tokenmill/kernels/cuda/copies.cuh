// Asynchronous copies into shared memory, and dependent launch.

// Starts copying 16 bytes, or zeros if they are not `wanted`. The address must be valid either way.
__device__ inline void copy_async(u32 to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

// Starts bringing a multiple of 16 bytes into L2, on cards that can do so with one instruction.
__device__ inline void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes));
#endif
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most this many of the thread's latest commits are unfinished.
template <int UNFINISHED>
__device__ inline void await_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(UNFINISHED) : "memory"); }

// The rules of dependent launch are with the Triton functions of the same names.
#if DEPENDENT
__device__ inline void release_next() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
__device__ inline void release_next() {}
__device__ inline void await_inputs() {}
#endif
