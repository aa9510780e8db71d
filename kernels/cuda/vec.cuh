// Moves eight consecutive elements at a time, as vectors wherever the address allows it.
#pragma once

#include "simt.cuh"

namespace nibble {

constexpr int kVecSize = 8;

// The elements as they lie in memory; a 16-bit type fills the first four words. Fetching is apart from widening so that
// several fetches can be in flight.
struct Vec {
  uint32_t words[kVecSize];
};

__host__ __device__ constexpr int bytes_of(int type) { return type == NIBBLE_F32 ? 4 : 2; }

__device__ __forceinline__ int vec_count(int64_t left) { return left < kVecSize ? static_cast<int>(left) : kVecSize; }

__device__ __forceinline__ uint32_t fetch_one(const void* array, int type, int64_t index) {
  return type == NIBBLE_F32 ? load(static_cast<const uint32_t*>(array) + index)
                            : load(static_cast<const uint16_t*>(array) + index);
}

__device__ __forceinline__ float load_float(const void* array, int type, int64_t index) {
  return to_float(fetch_one(array, type, index), type);
}

__device__ __forceinline__ void store_float(void* array, int type, int64_t index, float value) {
  if (type == NIBBLE_F32) return store(static_cast<float*>(array) + index, value);
  store(static_cast<uint16_t*>(array) + index, static_cast<uint16_t>(to_pair(value, 0, type)));
}

__device__ __forceinline__ void prefetch(const void* array, int type, int64_t index) {
  if (array) prefetch(static_cast<const char*>(array) + index * bytes_of(type));
}

// Elements from `count` on are zero, and are not read.
__device__ __forceinline__ Vec fetch(const void* array, int type, int64_t index, int count = kVecSize) {
  const char* from = static_cast<const char*>(array) + index * bytes_of(type);
  Vec vec = {};
  if (count == kVecSize && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kVecSize; i += 4) {
      if (i > 0 && type != NIBBLE_F32) break;
      const uint4 four = load(reinterpret_cast<const uint4*>(from + 4 * i));
      vec.words[i] = four.x, vec.words[i + 1] = four.y, vec.words[i + 2] = four.z, vec.words[i + 3] = four.w;
    }
  } else if (type == NIBBLE_F32) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i < count) vec.words[i] = fetch_one(from, type, i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i < count) vec.words[i / 2] |= fetch_one(from, type, i) << i % 2 * 16;
    }
  }
  return vec;
}

// Writes the first `count` elements.
__device__ __forceinline__ void put(void* array, int type, int64_t index, const Vec& vec, int count = kVecSize) {
  char* to = static_cast<char*>(array) + index * bytes_of(type);
  const uint32_t (&words)[kVecSize] = vec.words;
  if (count == kVecSize && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    store(reinterpret_cast<uint4*>(to), uint4{words[0], words[1], words[2], words[3]});
    if (type == NIBBLE_F32) store(reinterpret_cast<uint4*>(to) + 1, uint4{words[4], words[5], words[6], words[7]});
  } else if (type == NIBBLE_F32) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i < count) store(reinterpret_cast<uint32_t*>(to) + i, words[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i < count) store(reinterpret_cast<uint16_t*>(to) + i, static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
    }
  }
}

__device__ __forceinline__ void widen(const Vec& vec, int type, float (&values)[kVecSize]) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    const uint32_t whole = vec.words[i], half = vec.words[i / 2] >> i % 2 * 16 & 0xffff;
    values[i] = to_float(type == NIBBLE_F32 ? whole : half, type);
  }
}

__device__ __forceinline__ Vec narrow(const float (&values)[kVecSize], int type) {
  Vec vec = {};
  if (type == NIBBLE_F32) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec.words[i] = __float_as_uint(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; i += 2) vec.words[i / 2] = to_pair(values[i], values[i + 1], type);
  }
  return vec;
}

}  // namespace nibble
