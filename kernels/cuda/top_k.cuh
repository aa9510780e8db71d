// One warp chooses one token's experts and weighs them.
#pragma once

#include <cmath>

#include "element.cuh"
#include "launch.cuh"

namespace nibble {

constexpr int kMaxRanks = 64;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A token's logits, held across a warp: lane l has the experts l, l + 32, ...
template <int kPerLane>
class Logits {
 public:
  struct Pick {
    int expert;
    float logit;
  };

  // Starts the loads. Decoding is apart, so that several tokens' loads can be in flight. Only a kernel that has
  // followed the previous one may read through the L1 cache.
  __device__ void fetch(const NibbleChoice& choice, int64_t token, bool cached = false) {
    const auto* words = static_cast<const uint32_t*>(choice.logits);
    const auto* halves = static_cast<const uint16_t*>(choice.logits);
    if (choice.type == NIBBLE_F32)
      return cached ? fetch_as<true>(words, choice, token) : fetch_as<false>(words, choice, token);
    cached ? fetch_as<true>(halves, choice, token) : fetch_as<false>(halves, choice, token);
  }

  // Returns whether this lane has a NaN, which ranks as -infinity.
  __device__ bool decode(const NibbleChoice& choice) {
    bool nan = false;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      const float logit = to_float(keys_[i], choice.type);
      nan |= isnan(logit);
      keys_[i] = expert(i) < choice.experts ? key(fmaxf(logit, -INFINITY)) : kTaken;
    }
    return nan;
  }

  // How many experts take() would give before this one.
  __device__ int rank(int target) const {
    uint32_t own = kTaken;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) own = i == target / 32 ? keys_[i] : own;
    const uint32_t bar = __shfl_sync(kAllLanes, own, target % 32);
    int before = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) before += keys_[i] > bar || (keys_[i] == bar && expert(i) < target);
    return __reduce_add_sync(kAllLanes, before);
  }

  // Removes the largest logit; among equals, the one of the lowest index.
  __device__ Pick take() {
    uint32_t own = kTaken;
    int own_expert = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      if (keys_[i] > own) own = keys_[i], own_expert = expert(i);
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, own);
    const int winner = __reduce_min_sync(kAllLanes, own == best ? own_expert : INT_MAX);
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      if (expert(i) == winner) keys_[i] = kTaken;
    }
    return {winner, value(best)};
  }

  // This lane's part of the sum of `term(logit)` over the experts not yet taken.
  template <class Term>
  __device__ float sum_left(Term term) const {
    float sum = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) sum += keys_[i] == kTaken ? 0 : term(value(keys_[i]));
    return sum;
  }

 private:
  static constexpr int kUnroll = kPerLane <= 16 ? kPerLane : 1;
  static constexpr uint32_t kTaken = 0, kSign = 0x80000000;

  __device__ static int expert(int i) { return i * 32 + threadIdx.x % 32; }

  // With a choice of type or cache inside the loop, each load would wait for the one before it.
  template <bool kCached, class Bits>
  __device__ void fetch_as(const Bits* logits, const NibbleChoice& choice, int64_t token) {
    const Bits* own = logits + token * choice.experts + expert(0);
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      keys_[i] = 0;
      if (expert(i) < choice.experts) keys_[i] = kCached ? __ldca(own + i * 32) : __ldcg(own + i * 32);
    }
  }

  // Keys order as their floats do, and both zeros have the same one.
  __device__ static uint32_t key(float logit) {
    const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit);
    return bits & kSign ? ~bits : bits | kSign;
  }
  __device__ static float value(uint32_t key) { return __uint_as_float(key & kSign ? key ^ kSign : ~key); }

  uint32_t keys_[kPerLane];
};

// Calls `emit(rank, expert, weight)` once for each rank, in the lane rank % 32.
template <int kPerLane, class Emit>
__device__ __forceinline__ void choose_experts(const NibbleChoice& choice, int64_t token, Emit emit) {
  Logits<kPerLane> logits;
  logits.fetch(choice, token);
  const bool has_nan = __any_sync(kAllLanes, logits.decode(choice));
  const int lane = threadIdx.x % 32;
  int experts[2] = {};
  float weights[2] = {}, top = 0;
  for (int rank = 0; rank < choice.top_k; ++rank) {
    const auto [expert, logit] = logits.take();
    if (rank == 0) top = logit;
    float weight = logit;
    if (choice.mode == NIBBLE_ROUTE_SPARSE_MIXER) {
      const auto share = [picked = logit](float other) {
        return picked - other <= 0.02f * fmaxf(fabsf(other), picked) ? expf(other - picked) : 0;
      };
      weight = isinf(logit) ? NAN : 1 / (1 + warp_sum(logits.sum_left(share)));
    }
    if (rank == lane) experts[0] = expert, weights[0] = weight;
    if (rank == lane + 32) experts[1] = expert, weights[1] = weight;
  }

  float own_total = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (lane + 32 * i >= choice.top_k) continue;
    if (choice.mode == NIBBLE_ROUTE_SOFTMAX) weights[i] = expf(weights[i] - top);
    if (choice.mode == NIBBLE_ROUTE_GIVEN) {
      weights[i] =
          to_float(load_bits(choice.given_weights, choice.type, token * choice.experts + experts[i]), choice.type);
    }
    own_total += weights[i];
  }
  const bool softmax = choice.mode == NIBBLE_ROUTE_SOFTMAX;
  if (softmax && !choice.normalize) own_total += logits.sum_left([top](float logit) { return expf(logit - top); });
  const float total = softmax || (choice.mode == NIBBLE_ROUTE_GIVEN && choice.normalize) ? warp_sum(own_total) : 1;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (lane + 32 * i < choice.top_k) emit(lane + 32 * i, experts[i], has_nan ? NAN : weights[i] / total);
  }
}

}  // namespace nibble
