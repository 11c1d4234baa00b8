// From codes, as reference/quantised.py lays them out, to pairs of 16-bit floats. A conversion instruction would be
// slower than memory, so the codes' bits are put into floats whose value is then corrected exactly.
//
//   BITS     4, 8, or 16 for weights that are no codes
//   FLOATS   1 if the codes are small floats, 0 if they are integers
//   GROUPS   scales to a step of a row, or 0 if there are none
//   ZEROS    1 if each scale has a zero point

constexpr int STEP = 128;  // inputs

// 128 in bf16 and 1024 in fp16: the last bit of its mantissa is worth 1.
constexpr u32 BASE = twice(BF16 ? 0x4300 : 0x6400);

__device__ inline u32 and_or(u32 bits, u32 mask, u32 more) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(more));
  return bits;
}

// For codes at the top of each half. With their fields at the ends of the half's, they are too small by a power of two.
template <int EXPONENT_BITS>
__device__ inline u32 small_floats(u32 codes) {
  constexpr int WIDER = (BF16 ? 8 : 5) - EXPONENT_BITS, BIAS_OF_HALF = BF16 ? 127 : 15;
  constexpr u32 MAGNITUDES = twice((0x7fff & 0xffff << (16 - BITS)) >> WIDER);
  constexpr u32 CORRECTION = twice((2 * BIAS_OF_HALF - (1 << (EXPONENT_BITS - 1)) + 1) << (BF16 ? 7 : 10));
  return multiply_pairs(and_or(codes >> WIDER, MAGNITUDES, codes & SIGNS), CORRECTION);
}

// For a byte at the bottom of each half. bf16 has room for 7 of its bits, and the sign bit then takes 128 away.
__device__ inline u32 signed_bytes(u32 codes) {
  return subtract_pairs(and_or(codes, twice(0x7f), BASE), and_or(codes, twice(0x80), BASE));
}

__device__ inline u32 nibbles_plus_base(u32 word, int which) { return and_or(word >> 4 * which, twice(15), BASE); }

// One of the pairs in a word: `which` nibble of each half, or `which` two neighbouring bytes.
__device__ inline u32 unscaled(u32 word, int which, u32 zero) {
  u32 pair = word;
  if constexpr (BITS == 4 && FLOATS) {
    pair = small_floats<2>(word << (12 - 4 * which));
  } else if constexpr (BITS == 4) {
    pair = subtract_pairs(nibbles_plus_base(word, which), ZEROS ? add_pairs(zero, BASE) : BASE + twice(8));
  } else if constexpr (BITS == 8) {
    const u32 bytes = __byte_perm(word, 0, which ? 0x3322 : 0x1100);  // each twice
    pair = FLOATS ? small_floats<4>(bytes) : ZEROS ? subtract_pairs(signed_bytes(bytes), zero) : signed_bytes(bytes);
  }
  return pair;
}

__device__ inline u32 decode(u32 word, int which, u32 scale, u32 zero) {
  return GROUPS ? multiply_pairs(unscaled(word, which, zero), scale) : unscaled(word, which, zero);
}
