// One sub-group chooses one token's experts and weighs them.
#pragma once

#include "element.hpp"

namespace nibble {

// A token's logits, taken from the largest down. Lane l reads the experts l, l + 16, ... anew for each pick.
class Logits {
 public:
  struct Pick {
    int expert;
    float logit;
  };

  Logits(const NibbleChoice& choice, int token) : choice_(choice), first_(int64_t{token} * choice.experts) {}

  bool has_nan() const {
    bool found = false;
    for (int expert = lane(); expert < choice_.experts; expert += kLanes) found |= sycl::isnan(load(expert));
    return sycl::any_of_group(sub_group(), found);
  }

  // Among equals, the one of the lowest index.
  Pick take() {
    uint64_t best = 0;
    for_each_left([&](uint64_t key, float) { best = sycl::max(best, key); });
    last_ = sycl::reduce_over_group(sub_group(), best, sycl::maximum<uint64_t>());
    const int expert = ~static_cast<uint32_t>(last_);
    return {expert, ranked(expert)};
  }

  // The sum of `term(logit)` over the experts not yet taken.
  template <class Term>
  float sum_left(Term term) const {
    float sum = 0;
    for_each_left([&](uint64_t, float logit) { sum += term(logit); });
    return sycl::reduce_over_group(sub_group(), sum, sycl::plus<float>());
  }

  float given_weight(int expert) const { return load_element(choice_.given_weights, choice_.type, first_ + expert); }

 private:
  float load(int expert) const { return load_element(choice_.logits, choice_.type, first_ + expert); }
  float ranked(int expert) const { return sycl::fmax(load(expert), -INFINITY); }

  // Keys order as the picks do. Both zeros rank the same.
  template <class Visit>
  void for_each_left(Visit visit) const {
    for (int expert = lane(); expert < choice_.experts; expert += kLanes) {
      constexpr uint32_t kSign = 0x80000000;
      const float logit = ranked(expert);
      const uint32_t own = sycl::bit_cast<uint32_t>(logit), bits = own == kSign ? 0 : own;
      const uint64_t key = uint64_t{bits & kSign ? ~bits : bits | kSign} << 32 | ~static_cast<uint32_t>(expert);
      if (key < last_) visit(key, logit);
    }
  }

  const NibbleChoice& choice_;
  int64_t first_;
  uint64_t last_ = ~uint64_t{0};
};

inline float sparse_mixer_share(const Logits& logits, float picked) {
  const float others = logits.sum_left([picked](float other) {
    return picked - other <= 0.02f * sycl::fmax(sycl::fabs(other), picked) ? sycl::exp(other - picked) : 0;
  });
  return sycl::isinf(picked) ? NAN : 1 / (1 + others);
}

// Writes the token's `top_k` experts and weights.
inline void choose_experts(const NibbleChoice& choice, int token, int32_t* experts, float* weights) {
  Logits logits(choice, token);
  const bool softmax = choice.mode == NIBBLE_ROUTE_SOFTMAX, given = choice.mode == NIBBLE_ROUTE_GIVEN;
  float top = 0, total = 0;
  for (int rank = 0; rank < choice.top_k; ++rank) {
    const auto [expert, logit] = logits.take();
    if (rank == 0) top = logit;
    const float weight = softmax ? sycl::exp(logit - top)
                         : given ? logits.given_weight(expert)
                                 : sparse_mixer_share(logits, logit);
    total += weight;
    if (rank % kLanes == lane()) experts[rank] = expert, weights[rank] = weight;
  }
  if (softmax && !choice.normalize) total += logits.sum_left([top](float logit) { return sycl::exp(logit - top); });
  if (!softmax && !(given && choice.normalize)) total = 1;
  if (logits.has_nan()) total = NAN;
  for (int rank = lane(); rank < choice.top_k; rank += kLanes) weights[rank] /= total;
}

}  // namespace nibble
