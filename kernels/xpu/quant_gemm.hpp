// W4A16 and W8A16: codes become f16 weights in registers, each in the lane that already holds it.
//
// Read as 16-bit elements, a line of codes gives lane l one element of channel l / 2 and one of channel 8 + l / 2, just
// as a line of f16 weights does. Field i of both elements is therefore line i of the weights that the line stands for.
#pragma once

#include "gemm.hpp"
#include "groups.hpp"
#include "half_rows.hpp"

namespace nibble {

template <class Tiling, int kBits>
class QuantSteps {
  using Rows = HalfRows<Tiling, cute::half_t>;

 public:
  // With few rows there are registers to spare, and memory is waited for half as often.
  static constexpr int kDepth = Tiling::kFragments == 1 ? 64 : 32, kInputBits = 16, kWeightBits = kBits;

  QuantSteps(const NibbleGemm& gemm, const Place<Tiling>& place, const Operands& operands, int first_step)
      : rows_(operands, place),
        codes_(operands.weights),
        groups_(gemm.weights, place.first_strip, lane() / 2),
        strip_lines_(operands.strip_lines),
        has_zeros_(gemm.weights.zeros != nullptr) {
    load_groups(first_step);
  }

  void multiply(int step, typename Tiling::Sums& sums) {
    typename Rows::Registers rows[kDepth / 32];
    Codes codes[Tiling::kStrips][kSlices];
    NIBBLE_UNROLL
    for (int strip = 0; strip < Tiling::kStrips; ++strip) {
      codes_.template copy<uint16_t>(0, strip * strip_lines_ + step * kLines, codes[strip]);
    }
    NIBBLE_UNROLL
    for (int i = 0; i < kDepth / 32; ++i) rows_.load(step * kDepth + 32 * i, rows[i]);
    const Factors factors = next_;
    load_groups(step + 1);
    NIBBLE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      NIBBLE_UNROLL
      for (int strip = 0; strip < Tiling::kStrips; ++strip) {
        const auto weights = unpack(codes[strip][slice], factors.scales[strip][slice], factors.zeros[strip][slice]);
        Rows::multiply(rows[slice / 2], slice % 2, weights, sums[strip]);
      }
    }
  }

 private:
  // A slice is one DPAS's depth, which is also the smallest group.
  static constexpr int kSlices = kDepth / 16, kLines = kDepth * kBits / 32, kFields = 16 / kBits;
  using Codes = Vector<uint16_t, 16 / kFields>;

  struct Factors {
    uint32_t scales[Tiling::kStrips][kSlices];
    uint16_t zeros[Tiling::kStrips][kSlices];
  };

  // A step ahead of their use, since nothing prefetches them.
  void load_groups(int step) {
    constexpr int kCount = Tiling::kStrips * kSlices;
    NIBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      next_.scales[i / kSlices][i % kSlices] = groups_.scales(i / kSlices, step * kDepth + i % kSlices * 16);
      next_.zeros[i / kSlices][i % kSlices] = 0x101 << (kBits - 1);
    }
    if (!has_zeros_) return;
    NIBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      next_.zeros[i / kSlices][i % kSlices] = groups_.zeros(i / kSlices, step * kDepth + i % kSlices * 16);
    }
  }

  // The f16 numbers from 1024 up count in ones in their lowest bit, and those from 64 up in their fifth. A code that is
  // set into one of them, less its zero point set in likewise, is the exact difference.
  static HalfWeights unpack(const Codes& codes, uint32_t scales, uint16_t zeros) {
    constexpr uint16_t kMask = (1 << kBits) - 1, kSign = kBits == 4 ? 8 : 0;
    const auto half = [](uint32_t bits) { return sycl::bit_cast<sycl::half>(static_cast<uint16_t>(bits)); };
    HalfWeights weights;
    NIBBLE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int side = i % 2, line = i / 2, field = line % kFields, place = field * kBits % 8;
      const uint16_t element = codes[line / kFields * 2 + side], base = place ? 0x5400 : 0x6400;
      const uint16_t byte = field * kBits < 8 ? element : element >> 8, zero = zeros >> 8 * side & 255;
      const sycl::half code = half((byte & kMask << place) ^ (base | kSign << place));
      weights[i] = sycl::bit_cast<uint16_t>((code - half(base | zero << place)) * half(scales >> 16 * side));
    }
    return weights;
  }

  Rows rows_;
  LineLoad<kLines> codes_;
  Groups<uint32_t, uint16_t> groups_;
  Factors next_;
  int strip_lines_;
  bool has_zeros_;
};

}  // namespace nibble
