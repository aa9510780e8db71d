// The three element types. 16-bit conversions are written out because older compilers have no such types.
#ifndef NIBBLE_MOCK_FLOATS_H_
#define NIBBLE_MOCK_FLOATS_H_

#include <cmath>
#include <cstring>

#include "memory.h"

namespace mock {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

inline uint16_t narrow(int type, float value) {
  if (std::isnan(value)) return 0x7fff;
  if (type == NIBBLE_BF16) return shift_to_nearest_even(bit_cast<uint32_t>(value), 16);
  uint16_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  float magnitude = std::fabs(value);
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | std::lrint(magnitude * 0x1p24f);
  return sign | shift_to_nearest_even(bit_cast<uint32_t>(magnitude * 0x1p-112f), 13);
}

inline float widen(int type, uint16_t bits) {
  if (type == NIBBLE_BF16) return bit_cast<float>(uint32_t{bits} << 16);
  uint32_t rest = bits & 0x7fff;
  float magnitude = rest < 0x400    ? rest * 0x1p-24f
                    : rest < 0x7c00 ? bit_cast<float>(rest << 13) * 0x1p112f
                    : rest > 0x7c00 ? NAN
                                    : INFINITY;
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | uint32_t{bits} >> 15 << 31);
}

enum class Aligned { kToElement, kTo16Bytes };

// An array in device memory whose type is known only at run time.
class Floats {
 public:
  Floats(Memory& memory, const char* name, const void* address, int type, size_t count,
         Aligned aligned = Aligned::kTo16Bytes)
      : type_(type) {
    REQUIRE(type == NIBBLE_F32 || type == NIBBLE_F16 || type == NIBBLE_BF16);
    size_t bytes = type == NIBBLE_F32 ? 4 : 2;
    data_ = memory.view<uint8_t>(name, address, count * bytes, aligned == Aligned::kToElement ? bytes : 16);
  }

  float operator[](size_t index) const {
    return type_ == NIBBLE_F32 ? static_cast<float*>(data_)[index] : widen(type_, static_cast<uint16_t*>(data_)[index]);
  }

  void set(size_t index, float value) {
    if (type_ == NIBBLE_F32) {
      static_cast<float*>(data_)[index] = value;
    } else {
      static_cast<uint16_t*>(data_)[index] = narrow(type_, value);
    }
  }

 private:
  int type_;
  void* data_;
};

}  // namespace mock

#endif  // NIBBLE_MOCK_FLOATS_H_
