// The routing launch: each token's experts and weights, then the sort into rows and tiles.
#ifndef NIBBLE_MOCK_ROUTE_H_
#define NIBBLE_MOCK_ROUTE_H_

#include <algorithm>
#include <numeric>

#include "floats.h"

namespace mock {

inline void check_route(const NibbleRoute& route) {
  REQUIRE(route.tokens >= 1 && route.top_k >= 1 && route.top_k <= route.experts);
  REQUIRE(int64_t{route.tokens} * route.top_k <= kMaxRows);
  REQUIRE(route.mode >= NIBBLE_ROUTE_SOFTMAX && route.mode <= NIBBLE_ROUTE_SPARSE_MIXER);
  REQUIRE(route.mode != NIBBLE_ROUTE_SPARSE_MIXER || route.top_k == 2);
  int routes = route.tokens * route.top_k;
  REQUIRE(route.tile_rows >= 1 && route.tile_slots == std::min(routes, routes / route.tile_rows + route.experts));
}

// The softmax share of `expert`. The sparse mixer counts only the logits near its own, and not the earlier pick's.
inline float share(const std::vector<float>& logits, int expert, int first_pick, bool sparse) {
  float top = logits[sparse ? expert : first_pick], sum = 0;
  for (int other = 0; other < static_cast<int>(logits.size()); ++other) {
    bool is_far = top - logits[other] > 0.02f * std::max(std::fabs(logits[other]), top);
    bool is_taken = other == first_pick && expert != first_pick;
    if (!sparse || !(is_far || is_taken)) sum += std::exp(logits[other] - top);
  }
  return std::exp(logits[expert] - top) / sum;
}

inline void choose_experts(Memory& memory, const NibbleRoute& route, int32_t* experts, float* weights) {
  size_t count = size_t{1} * route.tokens * route.experts;
  bool given = route.mode == NIBBLE_ROUTE_GIVEN, sparse = route.mode == NIBBLE_ROUTE_SPARSE_MIXER;
  Floats all_logits(memory, "route.logits", route.logits, route.type, count, Aligned::kToElement);
  Floats given_weights =
      given ? Floats(memory, "route.given_weights", route.given_weights, route.type, count, Aligned::kToElement)
            : all_logits;
  std::vector<float> logits(route.experts);
  std::vector<int> order(route.experts);
  for (size_t first = 0; first < count; first += route.experts, experts += route.top_k, weights += route.top_k) {
    for (int expert = 0; expert < route.experts; ++expert) logits[expert] = all_logits[first + expert];
    bool has_nan = std::any_of(logits.begin(), logits.end(), [](float logit) { return std::isnan(logit); });
    std::iota(order.begin(), order.end(), 0);
    if (!has_nan) std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    for (int rank = 0; rank < route.top_k; ++rank) {
      int expert = experts[rank] = order[rank];
      weights[rank] = has_nan ? NAN : given ? given_weights[first + expert] : share(logits, expert, order[0], sparse);
    }
    float sum = route.normalize && !sparse ? std::accumulate(weights, weights + route.top_k, 0.0f) : 1;
    for (int rank = 0; rank < route.top_k; ++rank) weights[rank] /= sum;
  }
}

inline void run_route(Memory& memory, const NibbleRoute& route) {
  int routes = route.tokens * route.top_k;
  auto* experts = memory.view<int32_t>("route.experts_of_routes", route.experts_of_routes, routes);
  auto* rows = memory.view<int32_t>("route.rows_of_routes", route.rows_of_routes, routes);
  auto* tokens = memory.view<int32_t>("route.tokens_of_rows", route.tokens_of_rows, routes);
  auto* tiles = memory.view<NibbleTile>("route.tiles", route.tiles, route.tile_slots);
  choose_experts(memory, route, experts, memory.view<float>("route.weights", route.weights, routes));

  std::vector<int> sorted(routes);
  std::iota(sorted.begin(), sorted.end(), 0);
  std::stable_sort(sorted.begin(), sorted.end(), [&](int a, int b) { return experts[a] < experts[b]; });
  std::fill_n(tiles, route.tile_slots, NibbleTile{});
  for (int row = 0, slot = -1; row < routes; ++row) {
    int expert = experts[sorted[row]];
    rows[sorted[row]] = row;
    tokens[row] = sorted[row] / route.top_k;
    if (slot < 0 || tiles[slot].expert != expert || tiles[slot].rows == route.tile_rows) {
      REQUIRE(slot + 1 < route.tile_slots);
      tiles[++slot] = {expert, row, 0, 0};
    }
    ++tiles[slot].rows;
  }
}

}  // namespace mock

#endif  // NIBBLE_MOCK_ROUTE_H_
