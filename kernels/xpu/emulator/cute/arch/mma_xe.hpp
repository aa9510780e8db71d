// SYCL-TLA's DPAS atom in software, for 16-bit floats and for int8 times int4. It keeps the original's register types.
#pragma once

#define XE_DPAS_TT HardwareDpas
#include_next <cute/arch/mma_xe.hpp>
#undef XE_DPAS_TT

#include "platform.hpp"

namespace cute {

// The image of A is row-major. That of B has rows of 16 words, each of consecutive depths of one column. Lane n holds
// column n of C and D.
template <int M, class TypeD, class TypeA, class TypeB = TypeA, class TypeC = TypeD>
struct XE_DPAS_TT : HardwareDpas<M, TypeD, TypeA, TypeB, TypeC> {
  using Base = HardwareDpas<M, TypeD, TypeA, TypeB, TypeC>;

  template <class CVector>
  NIBBLE_ATOM static void fma(typename Base::DVector& d, const typename Base::AVector& a,
                              const typename Base::BVector& b, const CVector& c) {
    constexpr int kBits = sizeof_bits_v<TypeB>, kPerWord = 32 / kBits;
    static_assert(kBits == 16 || (is_same_v<TypeA, int8_t> && is_same_v<TypeB, int4_t>), "not modelled");
    TypeD sums[M], left[Base::K / nibble::kLanes][M];
#pragma unroll
    for (int row = 0; row < M; ++row) {
      sums[row] = static_cast<TypeD>(c[row]);
#pragma unroll
      for (int i = 0; i < Base::K / nibble::kLanes; ++i) {
        left[i][row] = value<TypeA>(a[row * Base::K / nibble::kLanes + i]);
      }
    }
    NIBBLE_UNROLL
    for (int line = 0; line < Base::K / kPerWord; ++line) {
      const uint32_t word = own_word(b, line);
      NIBBLE_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        const int k = line * kPerWord + i;
        const TypeD right = value<TypeB>(word >> i * kBits);
#pragma unroll
        for (int row = 0; row < M; ++row) {
          const TypeD own = k < nibble::kLanes ? left[0][row] : left[Base::K / nibble::kLanes - 1][row];
          sums[row] += sycl::group_broadcast(nibble::sub_group(), own, k % nibble::kLanes) * right;
        }
      }
    }
#pragma unroll
    for (int row = 0; row < M; ++row) d[row] = sums[row];
  }

 private:
  // The element in the low bits.
  template <class T>
  static TypeD value(uint32_t bits) {
    if constexpr (is_same_v<T, half_t>) {
      return sycl::bit_cast<sycl::half>(static_cast<uint16_t>(bits));
    } else if constexpr (is_same_v<T, bfloat16_t>) {
      return sycl::bit_cast<float>(bits << 16);
    } else {
      return static_cast<int32_t>(bits << (32 - sizeof_bits_v<T>)) >> (32 - sizeof_bits_v<T>);
    }
  }

  // This lane's column of one row of B's image, whose parts lie in neighbouring lanes.
  static uint32_t own_word(const typename Base::BVector& b, int line) {
    using Part = conditional_t<sizeof_bits_v<TypeB> == 16, uint16_t, uint8_t>;
    constexpr int kParts = 4 / sizeof(Part), kPartBits = 32 / kParts;
    uint32_t held = 0, word = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      held |= uint32_t{reinterpret_cast<const Part*>(&b)[line * kParts + i]} << i * kPartBits;
    }
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const int index = nibble::lane() * kParts + i;
      const uint32_t theirs = sycl::select_from_group(nibble::sub_group(), held, index % nibble::kLanes);
      word |= uint32_t{static_cast<Part>(theirs >> index / nibble::kLanes * kPartBits)} << i * kPartBits;
    }
    return word;
  }
};

}  // namespace cute
