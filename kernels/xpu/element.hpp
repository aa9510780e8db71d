// The three float types, chosen at run time.
#pragma once

#include <cmath>

#include "nibble_kernels.h"
#include "surface.hpp"

namespace nibble {

inline float from_f16(uint16_t bits) { return sycl::bit_cast<sycl::half>(bits); }
inline uint16_t to_f16(float value) { return sycl::bit_cast<uint16_t>(sycl::half(value)); }

// By hand, since the runtime's conversion is a call into a library that SPIR-V images link at load.
inline uint16_t to_bf16(float value) {
  const auto bits = sycl::bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_16_bits(uint16_t bits, int type) {
  return type == NIBBLE_F16 ? from_f16(bits) : sycl::bit_cast<float>(uint32_t{bits} << 16);
}

inline uint16_t to_16_bits(float value, int type) { return type == NIBBLE_F16 ? to_f16(value) : to_bf16(value); }

inline float load_element(const void* array, int type, int64_t index) {
  if (type == NIBBLE_F32) return static_cast<const float*>(array)[index];
  return from_16_bits(static_cast<const uint16_t*>(array)[index], type);
}

inline void store_element(void* array, int type, int64_t index, float value) {
  if (type == NIBBLE_F32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = to_16_bits(value, type);
  }
}

}  // namespace nibble
