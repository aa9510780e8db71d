// Picks FP4 codes out of a word, whose layout nibble_kernels.h gives. The mock library runs this on the host.
#pragma once

#include <cstdint>

namespace nibble {

// The bits of `set` where the mask has them, and of `clear` elsewhere. nvcc would take that apart, at two more
// instructions a word.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
#else
  return (set & mask) | (clear & ~mask);
#endif
}

// Code `index` of each half of `word`, as a 16-bit float. A magnitude becomes the two lowest bits of the exponent and
// the highest of the mantissa, so E2M1's subnormal stays one. All four take nine instructions.
template <bool kBfloat>
__device__ inline uint32_t fp4_pair(uint32_t word, int index) {
  constexpr uint32_t kCode = kBfloat ? 0x81c081c0 : 0x8e008e00, kFromBelow = kBfloat ? 0x801c801c : 0x80808080;
  // The last two codes lie in the gaps that the first two leave, and come out together.
  const uint32_t two = index < 2 ? word : select_bits(kFromBelow, word << (kBfloat ? 2 : 7), word >> 3);
  const int odd_shift = !kBfloat ? 8 : index < 2 ? 3 : 4;
  return two << (index % 2 ? odd_shift : 0) & kCode;
}

}  // namespace nibble
