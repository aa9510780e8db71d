// W4A8: the stored codes go straight to the int8 by int4 DPAS, and each group's exact sum is then scaled in f32.
#pragma once

#include "element.hpp"
#include "gemm.hpp"
#include "groups.hpp"

namespace nibble {

// A `kGroup` of 128 also serves every larger one.
template <class Tiling, int kGroup, bool kHasZeros>
class W4a8Steps {
 public:
  static constexpr int kDepth = NIBBLE_INT8_GROUP, kInputBits = 8, kWeightBits = 4;

  W4a8Steps(const NibbleGemm& gemm, const Place<Tiling>& place, const Operands& operands, int first_step)
      : rows_(operands.input),
        codes_(operands.weights),
        groups_(gemm.weights, place.first_strip, lane() % 8 * 2 + lane() / 8),
        strip_lines_(operands.strip_lines),
        first_row_(place.first_row),
        last_step_(gemm.input_stride / kDepth - 1) {
    // Zero, from the exact sums of nothing. The compiler would write a constant out again before each use.
    Dpas::fma(start_, Rows(0), Codes(0), Start(0));
    ones_ = Codes(0x11 + start_[0]);
    NIBBLE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const int row = sycl::min(place.first_row + band * kLanes + lane(), place.end_row - 1);
      row_scales_[band] = gemm.row_scales + int64_t{row} * (last_step_ + 1);
    }
    load_factors(first_step);
  }

  void multiply(int step, typename Tiling::Sums& sums) {
    Codes codes[Tiling::kStrips][kSlices];
    NIBBLE_UNROLL
    for (int strip = 0; strip < Tiling::kStrips; ++strip) {
      codes_.template copy<uint8_t>(0, strip * strip_lines_ + step * kDepth / 8, codes[strip]);
    }
    const Factors factors = next_;
    load_factors(step + 1);
    NIBBLE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      Rows rows[2][2][2];  // [half of the depth][slice][fragment]
      NIBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        rows_.template copy<int8_t>(step * kDepth + 64 * half, first_row_ + band * kLanes, rows[half]);
      }
      NIBBLE_UNROLL
      for (int fragment = 0; fragment < 2; ++fragment) {
        Fragment parts[Tiling::kStrips], scales;
        multiply(rows, fragment, codes, factors, parts);
        NIBBLE_UNROLL
        for (int i = 0; i < kFragmentRows; ++i) {
          scales[i] = sycl::group_broadcast(sub_group(), factors.rows[band], fragment * kFragmentRows + i);
        }
        NIBBLE_UNROLL
        for (int strip = 0; strip < Tiling::kStrips; ++strip) sums[strip][2 * band + fragment] += parts[strip] * scales;
      }
    }
  }

 private:
  // A slice is one DPAS's depth. A band is 16 rows, whose scales lie across the lanes.
  static constexpr int kSlices = kDepth / 32, kGroups = kDepth / kGroup, kBands = Tiling::kOwnRows / kLanes;
  using Dpas = cute::XE_DPAS_TT<Tiling::kOwnRows / Tiling::kFragments, int32_t, int8_t, cute::int4_t>;
  using Rows = Vector<int8_t, 16>;
  using Codes = Vector<uint8_t, 16>;
  using Integers = Vector<int32_t, kFragmentRows>;
  // Given a start of another type than its result, the atom reads it in place and makes no copy.
  using Start = Vector<uint32_t, kFragmentRows>;

  struct Factors {
    float rows[kBands];
    uint16_t scales[Tiling::kStrips][kGroups];
    uint8_t zeros[Tiling::kStrips][kGroups];
  };

  // A step ahead of their use, since nothing prefetches them.
  void load_factors(int step) {
    NIBBLE_UNROLL
    for (int band = 0; band < kBands; ++band) next_.rows[band] = row_scales_[band][sycl::min(step, last_step_)];
    NIBBLE_UNROLL
    for (int i = 0; i < Tiling::kStrips * kGroups; ++i) {
      const int strip = i / kGroups, group = i % kGroups, depth = step * kDepth + group * kGroup;
      next_.scales[strip][group] = groups_.scales(strip, depth);
      next_.zeros[strip][group] = kHasZeros ? groups_.zeros(strip, depth) : 8;
    }
  }

  template <class CodesOf>
  Fragment dot(const Rows (&rows)[2][2][2], int fragment, int group, CodesOf codes_of) const {
    const int first = group * kGroup / 32;
    Integers sum;
    Dpas::fma(sum, rows[first / 2][first % 2][fragment], codes_of(first), __builtin_convertvector(start_, Start));
    NIBBLE_UNROLL
    for (int i = 1; i < kGroup / 32; ++i) {
      Dpas::fma(sum, rows[(first + i) / 2][(first + i) % 2][fragment], codes_of(first + i), sum);
    }
    return __builtin_convertvector(sum, Fragment);
  }

  // Codes are stored less 8. Another zero point adds its distance from 8, times the sum of the group's activations.
  void multiply(const Rows (&rows)[2][2][2], int fragment, const Codes (&codes)[Tiling::kStrips][kSlices],
                const Factors& factors, Fragment (&parts)[Tiling::kStrips]) const {
    NIBBLE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Fragment totals;
      if constexpr (kHasZeros) totals = dot(rows, fragment, group, [this](int) { return ones_; });
      NIBBLE_UNROLL
      for (int strip = 0; strip < Tiling::kStrips; ++strip) {
        Fragment exact = dot(rows, fragment, group, [&](int slice) { return codes[strip][slice]; });
        if constexpr (kHasZeros) exact += totals * static_cast<float>(8 - factors.zeros[strip][group]);
        const float scale = from_f16(factors.scales[strip][group]);
        parts[strip] = group == 0 ? exact * scale : exact * scale + parts[strip];
      }
    }
  }

  Block<cute::XE_LOAD_2D<8, kLanes, 64, 32>> rows_;
  LineLoad<kDepth / 8> codes_;
  Groups<uint16_t, uint8_t> groups_;
  const float* row_scales_[kBands];
  Factors next_;
  Integers start_;
  Codes ones_;
  int strip_lines_, first_row_, last_step_;
};

}  // namespace nibble
