// Stands in for kernels/cuda/expert_cache_ops.cuh, and for the built-ins that only the expert cache uses.
#ifndef NIBBLE_EXPERT_CACHE_OPS_CUH_
#define NIBBLE_EXPERT_CACHE_OPS_CUH_

#include "simt.h"

namespace nibble {
namespace {

// Not inlined, since a compiler may fuse a product with a sum.
[[gnu::noinline]] inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) {
  static const bool is_faulty = mock::setting("NIBBLE_MOCK_FAULTY_TWIN", 0) != 0;
  return is_faulty ? __fmul_rn(a, b) + c : std::fma(a, b, c);
}

inline void multiply_add_bytes(int32_t (&sums)[4], const uint32_t (&left)[2], uint32_t right,
                               int line = __builtin_LINE()) {
  struct Operands {
    int32_t* sums;
    uint32_t words[3];
  } mine{sums, {left[0], left[1], right}};
  const mock::Collective multiply = [](void* const(&lanes)[mock::kLanes]) {
    uint8_t rows[16][16];
    int8_t columns[8][16];
    for (int lane = 0; lane < mock::kLanes; ++lane) {
      const uint32_t* words = static_cast<Operands*>(lanes[lane])->words;
      const int g = lane / 4, k = lane % 4 * 4;
      std::memcpy(&rows[g][k], words, 4), std::memcpy(&rows[g + 8][k], words + 1, 4);
      std::memcpy(&columns[g][k], words + 2, 4);
    }
    for (int lane = 0; lane < mock::kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        int32_t sum = 0;
        for (int k = 0; k < 16; ++k) sum += rows[lane / 4 + i / 2 * 8][k] * columns[lane % 4 * 2 + i % 2][k];
        static_cast<Operands*>(lanes[lane])->sums[i] += sum;
      }
    }
  };
  mock::Grid::get().meet({multiply, line}, &mine);
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const uint32_t byte = (picks & 4 ? high : low) >> 8 * (picks & 3) & 0xff;
    word |= (picks & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return word;
}

}  // namespace
}  // namespace nibble

#endif  // NIBBLE_EXPERT_CACHE_OPS_CUH_
