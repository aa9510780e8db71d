// Sums each token's weighted expert outputs, in the order of their ranks.
#pragma once

#include "element.hpp"
#include "launch.hpp"

namespace nibble {

struct Combine {
  static constexpr int kSubGroups = 4, kRegisters = 128, kRun = 4, kColumns = kSubGroups * kLanes * kRun;

  static void run(const NibbleCombine& combine, const sycl::group<2>& group) {
    using Run = Vector<float, kRun>;
    const int token = static_cast<int>(group.get_group_id(0)), top_k = combine.choice.top_k;
    const int column = static_cast<int>(group.get_group_id(1) * kColumns + group.get_local_linear_id() * kRun);
    if (column >= combine.width) return;
    Run sums = 0;
    for (int route = token * top_k; route < (token + 1) * top_k; ++route) {
      const float* row = combine.input + int64_t{combine.rows_of_routes[route]} * combine.input_stride;
      sums += combine.weights[route] * *reinterpret_cast<const Run*>(row + column);
    }
    NIBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int64_t index = int64_t{token} * combine.width + column + i;
      if (column + i < combine.width) store_element(combine.output, combine.choice.type, index, sums[i]);
    }
  }
};

}  // namespace nibble
