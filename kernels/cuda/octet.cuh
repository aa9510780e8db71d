// Moves eight consecutive elements at a time, as vectors wherever the address allows it.
#pragma once

#include "simt.cuh"

namespace nibble {

constexpr int kOctet = 8;

// The elements as they lie in memory; a 16-bit type fills the first four words. Fetching is apart from widening so that
// several fetches can be in flight.
struct Octet {
  uint32_t words[kOctet];
};

__host__ __device__ constexpr int bytes_of(int type) { return type == NIBBLE_F32 ? 4 : 2; }

__device__ __forceinline__ int octet_count(int64_t left) { return left < kOctet ? static_cast<int>(left) : kOctet; }

__device__ __forceinline__ uint32_t fetch_one(const void* array, int type, int64_t index) {
  return type == NIBBLE_F32 ? load(static_cast<const uint32_t*>(array) + index)
                            : load(static_cast<const uint16_t*>(array) + index);
}

__device__ __forceinline__ float load_float(const void* array, int type, int64_t index) {
  return to_float(fetch_one(array, type, index), type);
}

__device__ __forceinline__ void prefetch(const void* array, int type, int64_t index) {
  if (array) prefetch(static_cast<const char*>(array) + index * bytes_of(type));
}

// Elements from `count` on are zero, and are not read.
__device__ __forceinline__ Octet fetch(const void* array, int type, int64_t index, int count = kOctet) {
  const char* from = static_cast<const char*>(array) + index * bytes_of(type);
  Octet octet = {};
  if (count == kOctet && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kOctet; i += 4) {
      if (i > 0 && type != NIBBLE_F32) break;
      const uint4 four = load(reinterpret_cast<const uint4*>(from + 4 * i));
      octet.words[i] = four.x, octet.words[i + 1] = four.y, octet.words[i + 2] = four.z, octet.words[i + 3] = four.w;
    }
  } else if (type == NIBBLE_F32) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) octet.words[i] = fetch_one(from, type, i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) octet.words[i / 2] |= fetch_one(from, type, i) << i % 2 * 16;
    }
  }
  return octet;
}

// Writes the first `count` elements.
__device__ __forceinline__ void put(void* array, int type, int64_t index, const Octet& octet, int count = kOctet) {
  char* to = static_cast<char*>(array) + index * bytes_of(type);
  const uint32_t (&words)[kOctet] = octet.words;
  if (count == kOctet && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    store(reinterpret_cast<uint4*>(to), uint4{words[0], words[1], words[2], words[3]});
    if (type == NIBBLE_F32) store(reinterpret_cast<uint4*>(to) + 1, uint4{words[4], words[5], words[6], words[7]});
  } else if (type == NIBBLE_F32) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) store(reinterpret_cast<uint32_t*>(to) + i, words[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) store(reinterpret_cast<uint16_t*>(to) + i, static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
    }
  }
}

__device__ __forceinline__ void widen(const Octet& octet, int type, float (&values)[kOctet]) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t whole = octet.words[i], half = octet.words[i / 2] >> i % 2 * 16 & 0xffff;
    values[i] = to_float(type == NIBBLE_F32 ? whole : half, type);
  }
}

__device__ __forceinline__ Octet narrow(const float (&values)[kOctet], int type) {
  Octet octet = {};
  if (type == NIBBLE_F32) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet.words[i] = __float_as_uint(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) octet.words[i / 2] = to_pair(values[i], values[i + 1], type);
  }
  return octet;
}

}  // namespace nibble
