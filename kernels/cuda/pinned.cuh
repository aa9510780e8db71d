// Keeps a value in a register.
#pragma once

#include "launch.cuh"

namespace nibble {

// Hides where a value came from, so that the compiler keeps it in a register. Otherwise it recomputes the addresses
// of a main loop in every turn, which doubles the loop's length at few rows. A whole warp must call it.
template <class Value>
__device__ __forceinline__ Value pinned(Value value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}
__device__ __forceinline__ const char* pinned(const char* pointer) {
  return reinterpret_cast<const char*>(pinned(reinterpret_cast<uint64_t>(pointer)));
}

}  // namespace nibble
