// One warp chooses one token's experts and weighs them.
#pragma once

#include <cmath>

#include "element.cuh"
#include "launch.cuh"
#include "pinned.cuh"

namespace nibble {

constexpr int kMaxRanks = 64;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Rounded step by step, so that every kernel finds the same bits, and so the same experts.
__device__ __forceinline__ float sigmoid(float logit) { return __fdividef(1, __fadd_rn(1, __expf(-logit))); }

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

  // Decodes the logits or, where the choice goes by other scores, those.
  __device__ bool score(const NibbleChoice& choice) {
    const bool is_sigmoid = choice.mode == NIBBLE_ROUTE_SIGMOID;
    if (is_sigmoid) {
      const int first = first_expert();
#pragma unroll(kUnroll)
      for (int i = 0; i < kPerLane; ++i) {
        const float bias = i * 32 < choice.experts - first ? __ldg(choice.score_biases + first + i * 32) : 0;
        keys_[i] = __float_as_uint(__fadd_rn(sigmoid(to_float(keys_[i], choice.type)), bias));
      }
    }
    return decode(choice, is_sigmoid ? NIBBLE_F32 : choice.type);
  }

  // Returns whether this lane has a NaN, which ranks as -infinity.
  __device__ bool decode(const NibbleChoice& choice, int type) {
    const int first = first_expert(), left = choice.experts - first;
    index_bits_ = kPerLane > 1 && type != NIBBLE_F32 ? kIndexBits : 0;
    bool nan = false;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      const float logit = to_float(keys_[i], type);
      nan |= isnan(logit);
      const uint32_t own = (key(fmaxf(logit, -INFINITY)) & ~index_bits_) | ((~first - i * 32) & index_bits_);
      keys_[i] = i * 32 < left ? own : kTaken;
    }
    return nan;
  }

  // How many experts take() would give before this one.
  __device__ int rank(int target) const {
    uint32_t own = kTaken;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) own = i == target / 32 ? keys_[i] : own;
    const uint32_t bar = __shfl_sync(kAllLanes, own, target % 32);
    const int ahead = target - lane();
    int before = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) before += keys_[i] > bar || (keys_[i] == bar && i * 32 < ahead);
    return __reduce_add_sync(kAllLanes, before);
  }

  // Removes the largest logit; among equals, the one of the lowest index.
  __device__ Pick take() {
    if (index_bits_) {
      // The keys above the ceiling are the taken ones, and their distance below it wraps around.
      uint32_t gaps[2] = {UINT_MAX, UINT_MAX};
#pragma unroll(kUnroll)
      for (int i = 0; i < kPerLane; ++i) {
        uint32_t& gap = gaps[kUnroll > 1 ? i % 2 : 0];
        gap = min(gap, ceiling_ - keys_[i]);
      }
      const uint32_t best = ceiling_ - __reduce_min_sync(kAllLanes, min(gaps[0], gaps[1]));
      ceiling_ = best - 1;
      return {static_cast<int>(~best & kIndexBits), value(best)};
    }
    uint32_t own = kTaken;
    int own_expert = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      if (keys_[i] > own) own = keys_[i], own_expert = i * 32;
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, own);
    const int winner = __reduce_min_sync(kAllLanes, own == best ? own_expert + lane() : INT_MAX);
    const int offset = winner - lane();
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      if (i * 32 == offset) keys_[i] = kTaken;
    }
    return {winner, value(best)};
  }

  // This lane's part of the sum of `term(logit)` over the experts not yet taken.
  template <class Term>
  __device__ float sum_left(Term term) const {
    float sum = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) sum += keys_[i] == kTaken || keys_[i] > ceiling_ ? 0 : term(value(keys_[i]));
    return sum;
  }

 private:
  static constexpr int kUnroll = kPerLane <= 32 ? kPerLane : 1;
  static constexpr uint32_t kTaken = 0, kSign = 0x80000000;
  // A 16-bit logit leaves these bits of its key free. With the expert in them no two keys are equal, and take() needs
  // one reduction instead of two.
  static constexpr uint32_t kIndexBits = 0xfff;

  __device__ static int lane() { return threadIdx.x % 32; }

  // Otherwise the compiler keeps a register for each of the lane's experts.
  __device__ static int first_expert() { return kPerLane > 8 ? pinned(lane()) : lane(); }

  // With a choice of type or cache inside the loop, each load would wait for the one before it.
  template <bool kCached, class Bits>
  __device__ void fetch_as(const Bits* logits, const NibbleChoice& choice, int64_t token) {
    const Bits* own = logits + token * choice.experts + lane();
    const int left = choice.experts - first_expert();
#pragma unroll(kUnroll)
    for (int i = 0; i < kPerLane; ++i) {
      keys_[i] = 0;
      if (i * 32 < left) keys_[i] = kCached ? __ldca(own + i * 32) : __ldcg(own + i * 32);
    }
  }

  // Keys order as their floats do, and both zeros have the same one.
  __device__ static uint32_t key(float logit) {
    const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit);
    return bits & kSign ? ~bits : bits | kSign;
  }
  __device__ float value(uint32_t key) const {
    return __uint_as_float((key & kSign ? key ^ kSign : ~key) & ~index_bits_);
  }

  uint32_t keys_[kPerLane];
  uint32_t index_bits_, ceiling_ = UINT_MAX;
};

struct Ignore {
  __device__ void operator()(int, int) const {}
};

// Calls `emit(rank, expert, weight)` once for each rank, in the lane rank % 32. Before that, all lanes call
// `found(rank, expert)` as soon as an expert is chosen.
template <int kPerLane, class Emit, class Found = Ignore>
__device__ __forceinline__ void choose_experts(const NibbleChoice& choice, int64_t token, Emit emit, Found found = {}) {
  Logits<kPerLane> logits;
  logits.fetch(choice, token);
  const bool has_nan = __any_sync(kAllLanes, logits.score(choice));
  const int lane = threadIdx.x % 32, chosen = choice.top_k - choice.shared;
  const auto load = [&](const void* array, int64_t index) {
    return to_float(load_bits(array, choice.type, index), choice.type);
  };
  const float shared_logit = choice.shared_logits ? load(choice.shared_logits, token) : INFINITY;
  int experts[2] = {};
  float weights[2] = {}, top = 0;
  for (int rank = 0; rank < chosen; ++rank) {
    const auto [expert, logit] = logits.take();
    found(rank, expert);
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
    if (lane + 32 * i >= chosen) continue;
    if (choice.mode == NIBBLE_ROUTE_SOFTMAX) weights[i] = expf(weights[i] - top);
    const int64_t at = token * choice.experts + experts[i];
    if (choice.mode == NIBBLE_ROUTE_GIVEN) weights[i] = load(choice.given_weights, at);
    if (choice.mode == NIBBLE_ROUTE_SIGMOID) weights[i] = fmaxf(sigmoid(load(choice.logits, at)), 1e-20f);
    own_total += weights[i];
  }
  const bool softmax = choice.mode == NIBBLE_ROUTE_SOFTMAX;
  if (softmax && !choice.normalize) own_total += logits.sum_left([top](float logit) { return expf(logit - top); });
  const float total =
      softmax || (choice.mode != NIBBLE_ROUTE_SPARSE_MIXER && choice.normalize) ? warp_sum(own_total) : 1;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int rank = lane + 32 * i;
    const float weight = rank < chosen ? weights[i] / total : choice.shared_weight * sigmoid(shared_logit);
    if (rank < choice.top_k)
      emit(rank, rank < chosen ? experts[i] : choice.experts + rank - chosen, has_nan ? NAN : weight);
  }
}

}  // namespace nibble
