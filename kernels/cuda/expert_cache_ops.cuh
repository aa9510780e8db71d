// What the twin takes from CUDA beyond simt.cuh. tests/mock/expert_cache.h stands in for this file, by defining its
// guard.
#ifndef NIBBLE_EXPERT_CACHE_OPS_CUH_
#define NIBBLE_EXPERT_CACHE_OPS_CUH_

#include <cstdint>

namespace nibble {

// 16 by 8 exact sums over a depth of 16. The left bytes are unsigned, and the right ones signed.
__device__ __forceinline__ void multiply_add_bytes(int32_t (&sums)[4], const uint32_t (&left)[2], uint32_t right) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
               : "r"(left[0]), "r"(left[1]), "r"(right));
}

// Each of the four lowest nibbles of `picks` names a byte. With its highest bit it gives that byte's sign, eight times.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(picks));
  return low;
}

}  // namespace nibble

#endif  // NIBBLE_EXPERT_CACHE_OPS_CUH_
