// One token's mixture.
#pragma once

#include "gemm.h"
#include "nibble_token.h"

namespace mock {

inline void check_token(const NibbleToken& token) {
  check_self_routed(token.choice);
  REQUIRE(token.choice.tokens == 1 && token.choice.type != NIBBLE_F32);
  REQUIRE(token.mlps[0].input && token.width <= NIBBLE_TOKEN_MAX_WIDTH);
  REQUIRE(token.mlps[1].input || !token.mlps[1].output);
  REQUIRE(!token.second_logit || (token.mlps[1].input && !token.mlps[1].output));
  for (const NibbleMlp& mlp : token.mlps) {
    if (!mlp.input) continue;
    REQUIRE((mlp.bits == 4 || mlp.bits == 8) && mlp.bits >= token.mlps[0].bits);
    for (const NibbleWeights& weights : {mlp.fc1, mlp.fc2}) {
      check_weights(weights, mlp.bits, false);
      REQUIRE(weights.group_shift >= 5 && weights.experts == (&mlp == token.mlps ? all_experts(token.choice) : 1));
    }
    REQUIRE(mlp.fc1.depth == token.width && mlp.fc2.channels == token.width);
    REQUIRE(mlp.fc1.channels == mlp.fc2.depth * (mlp.activation.gated ? 2 : 1));
    REQUIRE(mlp.fc2.depth % (1 << mlp.fc2.group_shift) == 0);
  }
}

inline std::vector<float> multiply(Memory& memory, int type, int bits, const NibbleWeights& shape, int expert,
                                   const std::vector<float>& input) {
  const Weights weights(memory, shape, type, bits, false);
  std::vector<float> row(shape.depth), sums;
  for (size_t n = size_t{1} * expert * shape.channels; sums.size() < static_cast<size_t>(shape.channels); ++n) {
    weights.decode(n, row.data());
    sums.push_back(dot(input.data(), row.data(), shape.depth) * weights.multiplier(n) + weights.bias(n));
  }
  return sums;
}

inline float second_weight(Memory& memory, const NibbleToken& token) {
  if (!token.second_logit) return 1;
  return sigmoid(
      Floats(memory, "token.second_logit", token.second_logit, token.choice.type, 1, Aligned::kToElement)[0]);
}

inline void run_token(Memory& memory, const NibbleToken& token) {
  const int type = token.choice.type;
  size_t slices = 0;
  std::vector<float> y(token.width);
  for (const NibbleMlp& mlp : token.mlps) {
    if (!mlp.input) continue;
    Routes routes(memory, token.choice);
    if (&mlp != token.mlps) routes.experts = {0}, routes.weights = {second_weight(memory, token)};
    if (mlp.output) y.assign(token.width, 0);
    const Floats input(memory, "mlp.input", mlp.input, type, token.width);
    std::vector<float> x(token.width), inner(mlp.fc2.depth);
    for (int k = 0; k < token.width; ++k) x[k] = input[k];
    for (size_t rank = 0; rank < routes.experts.size(); ++rank) {
      const std::vector<float> sums = multiply(memory, type, mlp.bits, mlp.fc1, routes.experts[rank], x);
      for (int k = 0; k < mlp.fc2.depth; ++k) inner[k] = widen(type, narrow(type, activate(mlp.activation, sums, k)));
      const std::vector<float> results = multiply(memory, type, mlp.bits, mlp.fc2, routes.experts[rank], inner);
      for (int n = 0; n < token.width; ++n) y[n] += routes.weights[rank] * results[n];
      slices += mlp.fc2.depth / NIBBLE_SLICE;
    }
    Floats output(memory, "mlp.output", mlp.output ? mlp.output : token.mlps[0].output, type, token.width,
                  Aligned::kToElement);
    for (int n = 0; n < token.width; ++n) output.set(n, y[n]);
  }
  std::fill_n(memory.view<float>("token.parts", token.parts, slices * token.width), slices * token.width, NAN);
}

}  // namespace mock
