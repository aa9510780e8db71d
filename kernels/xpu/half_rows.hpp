// A sub-group's 16-bit activations, 32 of the depth at a time, as the A operands of DPAS.
#pragma once

#include "tile.hpp"

namespace nibble {

// The B operand of a 16-bit DPAS: eight lines, which are 16 of a strip's depth.
using HalfWeights = Vector<uint16_t, 16>;

template <class Tiling, class Element>
class HalfRows {
  static constexpr int kRowsAtOnce = Tiling::kOwnRows < 32 ? Tiling::kOwnRows : 32;
  static constexpr int kLoads = Tiling::kOwnRows / kRowsAtOnce, kFragmentsAtOnce = kRowsAtOnce / kFragmentRows;

 public:
  using Registers = Vector<uint16_t, kFragmentRows>[kLoads][2][kFragmentsAtOnce];

  HalfRows(const Operands& operands, const Place<Tiling>& place) : block_(operands.input), row_(place.first_row) {}

  void load(int depth, Registers& rows) {
    NIBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) block_.template copy<uint16_t>(depth, row_ + i * kRowsAtOnce, rows[i]);
  }

  // Adds the product of the first or second `half` of the rows' depth to one strip's sums.
  static void multiply(const Registers& rows, int half, const HalfWeights& weights,
                       Fragment (&sums)[Tiling::kFragments]) {
    NIBBLE_UNROLL
    for (int i = 0; i < Tiling::kFragments; ++i) {
      cute::XE_DPAS_TT<kFragmentRows, float, Element>::fma(
          sums[i], rows[i / kFragmentsAtOnce][half][i % kFragmentsAtOnce], weights, sums[i]);
    }
  }

 private:
  Block<cute::XE_LOAD_2D<16, kRowsAtOnce, 32, 16>> block_;
  int row_;
};

}  // namespace nibble
