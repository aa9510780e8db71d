// The two launches that only move rows: stage and combine.
#ifndef NIBBLE_MOCK_ROWS_H_
#define NIBBLE_MOCK_ROWS_H_

#include <algorithm>

#include "route.h"

namespace mock {

inline void check_stage(const NibbleStage& stage) {
  REQUIRE(stage.rows >= 1 && stage.rows <= kMaxRows);
  REQUIRE(stage.width >= 1 && stage.width <= stage.input_stride && stage.width <= stage.output_stride);
  REQUIRE(stage.output_stride % 8 == 0 && !stage.quantize);
  REQUIRE((stage.row_scales != nullptr) == (stage.input_type == NIBBLE_F32));
}

// The power of two that puts the row's largest finite value high in f16's range.
inline float row_scale(const Floats& input, size_t first, int width) {
  float largest = 0;
  for (int k = 0; k < width; ++k) {
    if (std::isfinite(input[first + k])) largest = std::max(largest, std::fabs(input[first + k]));
  }
  return largest == 0 ? 1 : std::ldexp(1.0f, std::max(std::ilogb(largest) - 14, -126));
}

inline void run_stage(Memory& memory, const NibbleStage& stage) {
  size_t rows = stage.rows;
  int type = stage.input_type == NIBBLE_F32 ? NIBBLE_F16 : stage.input_type;
  Floats input(memory, "stage.input", stage.input, stage.input_type, (rows - 1) * stage.input_stride + stage.width,
               Aligned::kToElement);
  Floats output(memory, "stage.output", stage.output, type, rows * stage.output_stride);
  float* scales = memory.view_or_null<float>("stage.row_scales", stage.row_scales, rows);
  for (size_t row = 0; row < rows; ++row) {
    size_t first = row * stage.input_stride;
    float scale = scales ? scales[row] = row_scale(input, first, stage.width) : 1;
    for (int k = 0; k < stage.output_stride; ++k) {
      output.set(row * stage.output_stride + k, k < stage.width ? input[first + k] / scale : 0);
    }
  }
}

inline void check_combine(const NibbleCombine& combine) {
  combine.weights ? check_choice(combine.choice) : check_self_routed(combine.choice);
  REQUIRE((combine.weights != nullptr) == (combine.rows_of_routes != nullptr));
  REQUIRE(combine.width >= 1 && combine.width <= combine.input_stride && combine.input_stride % 8 == 0);
}

inline void run_combine(Memory& memory, const NibbleCombine& combine) {
  size_t tokens = combine.choice.tokens, top_k = combine.choice.top_k, routes = tokens * top_k;
  auto* input = memory.view<float>("combine.input", combine.input, routes * combine.input_stride);
  std::vector<float> own = combine.weights ? std::vector<float>() : Routes(memory, combine.choice).weights;
  auto* weights = combine.weights ? memory.view<float>("combine.weights", combine.weights, routes) : own.data();
  auto* rows = memory.view_or_null<uint32_t>("combine.rows_of_routes", combine.rows_of_routes, routes);
  Floats output(memory, "combine.output", combine.output, combine.choice.type, tokens * combine.width,
                Aligned::kToElement);
  for (size_t token = 0; token < tokens; ++token) {
    for (int n = 0; n < combine.width; ++n) {
      float sum = 0;
      for (size_t route = token * top_k; route < (token + 1) * top_k; ++route) {
        size_t row = rows ? rows[route] : route;
        REQUIRE(row < routes);
        sum += weights[route] * input[row * combine.input_stride + n];
      }
      output.set(token * combine.width + n, sum);
    }
  }
}

}  // namespace mock

#endif  // NIBBLE_MOCK_ROWS_H_
