// 16-bit floats: bf16 if BF16 is 1, otherwise fp16.

typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned short half_bits;

#if BF16
#define TYPE "bf16"
__device__ inline float widen(half_bits h) { return __uint_as_float((u32)h << 16); }
#else
#define TYPE "f16"
__device__ inline float widen(half_bits h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}
#endif

__device__ inline half_bits narrow(float f) {
  half_bits h;
  asm("cvt.rn." TYPE ".f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
}

// A *pair* is two of them in 32 bits. sm_80 has no arithmetic on pairs of bf16 but the multiply-add.
__device__ constexpr u32 twice(u32 half) { return half * 0x10001u; }
constexpr u32 ONE = twice(BF16 ? 0x3f80 : 0x3c00), SIGNS = twice(0x8000);

__device__ inline u32 narrow_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." TYPE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
__device__ inline u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs(a, b, SIGNS); }
__device__ inline u32 add_pairs(u32 a, u32 b) { return multiply_add_pairs(a, ONE, b); }
__device__ inline u32 subtract_pairs(u32 a, u32 b) { return multiply_add_pairs(b, ONE | SIGNS, a); }

__device__ inline void mma(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
