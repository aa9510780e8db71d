// f16 or bf16 weights, which go from memory to DPAS as they are.
#pragma once

#include "gemm.hpp"
#include "half_rows.hpp"

namespace nibble {

template <class Tiling, class Element>
class FloatSteps {
  using Rows = HalfRows<Tiling, Element>;

 public:
  static constexpr int kDepth = 32, kInputBits = 16, kWeightBits = 16;

  FloatSteps(const NibbleGemm&, const Place<Tiling>& place, const Operands& operands, int /*first_step*/)
      : rows_(operands, place), weights_(operands.weights), strip_lines_(operands.strip_lines) {}

  void multiply(int step, typename Tiling::Sums& sums) {
    typename Rows::Registers rows;
    HalfWeights weights[Tiling::kStrips][2];
    rows_.load(step * kDepth, rows);
    NIBBLE_UNROLL
    for (int strip = 0; strip < Tiling::kStrips; ++strip) {
      weights_.template copy<uint16_t>(0, strip * strip_lines_ + step * kDepth / 2, weights[strip]);
    }
    NIBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      NIBBLE_UNROLL
      for (int strip = 0; strip < Tiling::kStrips; ++strip)
        Rows::multiply(rows, half, weights[strip][half], sums[strip]);
    }
  }

 private:
  Rows rows_;
  LineLoad<kDepth / 2> weights_;
  int strip_lines_;
};

}  // namespace nibble
