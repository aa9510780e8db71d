// What the kernels of a decoder's other operators share. Their headers say what each computes.
#pragma once

#include "nibble_attention.h"
#include "nibble_decoder.h"
#include "nibble_norm.h"
#include "nibble_sampling.h"
#include "simt.cuh"

namespace nibble {

// These kernels have one form for all GPUs, so they keep to the least that any gives a block: that of 8.6, 8.9
// and 12.x. All of their shared memory is dynamic.
constexpr int kMaxSharedBytes = 99 << 10;

// Calls `work` with an element type as a compile-time constant.
template <class Work>
cudaError_t with_type(int type, Work work) {
  if (type == NIBBLE_F32) return work(std::integral_constant<int, NIBBLE_F32>{});
  return type == NIBBLE_F16 ? work(std::integral_constant<int, NIBBLE_F16>{})
                            : work(std::integral_constant<int, NIBBLE_BF16>{});
}

// The sum over each aligned group of `lanes`, with the same bits in all of them. A whole warp must call it.
__device__ __forceinline__ float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

}  // namespace nibble
