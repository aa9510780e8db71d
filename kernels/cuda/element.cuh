// Loads and stores of the three floating-point types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "nibble_kernels.h"

namespace nibble {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ __forceinline__ uint32_t load_bits(const void* array, int type, int64_t index) {
  return type == NIBBLE_F32 ? __ldcg(static_cast<const uint32_t*>(array) + index)
                            : __ldcg(static_cast<const uint16_t*>(array) + index);
}

__device__ __forceinline__ float to_float(uint32_t bits, int type) {
  return type == NIBBLE_F16 ? __half2float(__ushort_as_half(bits))
                            : __uint_as_float(type == NIBBLE_BF16 ? bits << 16 : bits);
}

template <class T>
using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (kIsHalf<T>) return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Writes the first `count` values, as one access where all are wanted and the address allows it.
template <class T, int kCount>
__device__ __forceinline__ void store_floats(T* to, const float (&values)[kCount], int count) {
  constexpr int kBytes = kCount * sizeof(T);
  using Words = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  T rounded[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) rounded[i] = static_cast<T>(values[i]);
  if (count >= kCount && reinterpret_cast<uintptr_t>(to) % kBytes == 0) {
    *reinterpret_cast<Words*>(to) = bit_cast<Words>(rounded);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) to[i] = rounded[i];
  }
}

}  // namespace nibble
