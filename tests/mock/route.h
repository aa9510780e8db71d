// The routing launch: each token's experts and weights, then the sort into rows and tiles.
#ifndef NIBBLE_MOCK_ROUTE_H_
#define NIBBLE_MOCK_ROUTE_H_

#include <algorithm>
#include <numeric>

#include "floats.h"

namespace mock {

inline int count_routes(const NibbleChoice& choice) { return choice.tokens * choice.top_k; }

inline int all_experts(const NibbleChoice& choice) { return choice.experts + choice.shared; }

inline void check_choice(const NibbleChoice& choice) {
  REQUIRE(choice.tokens >= 1 && choice.shared >= 0 && choice.top_k > choice.shared);
  REQUIRE(choice.top_k <= all_experts(choice) && choice.top_k <= 64 && (choice.shared || !choice.shared_logits));
  REQUIRE(int64_t{choice.tokens} * choice.top_k <= kMaxRows);
  REQUIRE(choice.mode >= NIBBLE_ROUTE_SOFTMAX && choice.mode <= NIBBLE_ROUTE_SIGMOID);
  REQUIRE((choice.mode == NIBBLE_ROUTE_SIGMOID) == (choice.score_biases != nullptr));
  REQUIRE(choice.mode != NIBBLE_ROUTE_SPARSE_MIXER || choice.top_k - choice.shared == 2);
}

inline void check_self_routed(const NibbleChoice& choice) {
  check_choice(choice);
  REQUIRE(choice.tokens <= (choice.shared || choice.score_biases ? 1 : NIBBLE_SELF_ROUTED_TOKENS));
  REQUIRE(choice.experts <= (choice.tokens == 1 ? NIBBLE_LONE_TOKEN_EXPERTS : NIBBLE_SELF_ROUTED_EXPERTS));
}

inline void check_route(const NibbleRoute& route) {
  check_choice(route.choice);
  int routes = count_routes(route.choice);
  REQUIRE(route.tile_rows >= 1 && (!route.even_tiles || route.tile_rows % 16 == 0));
  REQUIRE(route.tile_slots == std::min(routes, routes / route.tile_rows + all_experts(route.choice)));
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

inline float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

// Fills the last ranks of each token.
inline void add_shared(Memory& memory, const NibbleChoice& choice, int32_t* experts, float* weights) {
  for (int token = 0; token < choice.tokens; ++token) {
    float weight = choice.shared_weight;
    if (const void* logits = choice.shared_logits) {
      weight *= sigmoid(
          Floats(memory, "choice.shared_logits", logits, choice.type, choice.tokens, Aligned::kToElement)[token]);
    }
    const int first = (token + 1) * choice.top_k - choice.shared;
    std::iota(experts + first, experts + first + choice.shared, choice.experts);
    std::fill_n(weights + first, choice.shared, weight);
  }
}

inline void choose_experts(Memory& memory, const NibbleChoice& choice, int32_t* experts, float* weights) {
  size_t count = size_t{1} * choice.tokens * choice.experts;
  bool given = choice.mode == NIBBLE_ROUTE_GIVEN, sparse = choice.mode == NIBBLE_ROUTE_SPARSE_MIXER;
  Floats all_logits(memory, "choice.logits", choice.logits, choice.type, count, Aligned::kToElement);
  Floats given_weights =
      given ? Floats(memory, "choice.given_weights", choice.given_weights, choice.type, count, Aligned::kToElement)
            : all_logits;
  const float* biases = memory.view_or_null<float>("choice.score_biases", choice.score_biases, choice.experts);
  const int chosen = choice.top_k - choice.shared;
  add_shared(memory, choice, experts, weights);
  std::vector<float> logits(choice.experts);
  auto is_nan = [](float logit) { return std::isnan(logit); };
  std::vector<int> order(choice.experts);
  for (size_t first = 0; first < count; first += choice.experts, experts += choice.top_k, weights += choice.top_k) {
    for (int expert = 0; expert < choice.experts; ++expert) logits[expert] = all_logits[first + expert];
    for (int expert = 0; biases && expert < choice.experts; ++expert)
      logits[expert] = sigmoid(logits[expert]) + biases[expert];
    bool has_nan = std::any_of(logits.begin(), logits.end(), is_nan);
    std::iota(order.begin(), order.end(), 0);
    std::replace_if(logits.begin(), logits.end(), is_nan, -INFINITY);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    for (int rank = 0; rank < chosen; ++rank) {
      int expert = experts[rank] = order[rank];
      weights[rank] = has_nan  ? NAN
                      : given  ? given_weights[first + expert]
                      : biases ? std::max(sigmoid(all_logits[first + expert]), 1e-20f)
                               : share(logits, expert, order[0], sparse);
    }
    float sum = choice.normalize && !sparse ? std::accumulate(weights, weights + chosen, 0.0f) : 1;
    for (int rank = 0; rank < chosen; ++rank) weights[rank] /= sum;
  }
}

// The choice as a self-routed launch makes it, by route.
struct Routes {
  std::vector<int32_t> experts;
  std::vector<float> weights;

  Routes(Memory& memory, const NibbleChoice& choice) : experts(count_routes(choice)), weights(experts.size()) {
    choose_experts(memory, choice, experts.data(), weights.data());
  }
};

// The rows in all but the last tile of an expert that has `rows`.
inline int tile_size(const NibbleRoute& route, int rows) {
  return route.even_tiles ? round_up(ceil_div(rows, ceil_div(rows, route.tile_rows)), 16) : route.tile_rows;
}

inline void run_route(Memory& memory, const NibbleRoute& route) {
  int routes = count_routes(route.choice);
  auto* experts = memory.view<int32_t>("route.experts_of_routes", route.experts_of_routes, routes);
  auto* rows = memory.view<int32_t>("route.rows_of_routes", route.rows_of_routes, routes);
  auto* tokens = memory.view<int32_t>("route.tokens_of_rows", route.tokens_of_rows, routes);
  auto* tiles = memory.view<NibbleTile>("route.tiles", route.tiles, route.tile_slots);
  choose_experts(memory, route.choice, experts, memory.view<float>("route.weights", route.weights, routes));

  std::vector<int> sorted(routes);
  std::iota(sorted.begin(), sorted.end(), 0);
  std::stable_sort(sorted.begin(), sorted.end(), [&](int a, int b) { return experts[a] < experts[b]; });
  std::vector<int> counts(all_experts(route.choice));
  for (int index : sorted) ++counts[experts[index]];
  std::fill_n(tiles, route.tile_slots, NibbleTile{});
  for (int row = 0, slot = -1; row < routes; ++row) {
    int expert = experts[sorted[row]];
    rows[sorted[row]] = row;
    tokens[row] = sorted[row] / route.choice.top_k;
    if (slot < 0 || tiles[slot].expert != expert || tiles[slot].rows == tile_size(route, counts[expert])) {
      REQUIRE(slot + 1 < route.tile_slots);
      tiles[++slot] = {expert, row, 0, 0};
    }
    ++tiles[slot].rows;
  }
}

}  // namespace mock

#endif  // NIBBLE_MOCK_ROUTE_H_
