// Fetches vectors that are known to be whole and aligned. With no branch, several of these are in flight at once.
#pragma once

#include "vec.cuh"

namespace nibble {

// If `kEarly`, the array is older than the previous launch.
template <bool kEarly = false>
__device__ __forceinline__ Vec fetch_aligned(const void* array, int type, int64_t index) {
  const auto* from = reinterpret_cast<const uint4*>(static_cast<const char*>(array) + index * bytes_of(type));
  const auto read = [](const uint4* four) { return kEarly ? load_early(four) : load(four); };
  const uint4 low = read(from), high = type == NIBBLE_F32 ? read(from + 1) : uint4{};
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

}  // namespace nibble
