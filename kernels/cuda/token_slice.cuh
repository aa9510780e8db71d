// One block's slice of an MLP, for one token: 64 of FC1's activated values, and what they add to each of FC2's
// channels.
//
// Each warp streams its own weights through a ring, two strips at a time, and goes on from FC1's to FC2's without a
// pause. The token fills all eight columns of an mma.sync, so every lane of a group has the group's sums.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "activation.cuh"
#include "nibble_token.h"
#include "weight_loader.cuh"

namespace nibble {

template <class T, Code kCode, int kWarps, int kStages>
class TokenSlice {
  static constexpr int kStrips = 2, kWarpChannels = kStrips * kStripChannels;
  using Weights = WeightLoader<kCodeBits<kCode>, kStrips>;
  using Mma = std::conditional_t<kIsHalf<T>, cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Fragments = uint32_t[4][2];

 public:
  struct Shared {
    alignas(128) char rings[kWarps][kStages][Weights::kBytes];
    alignas(16) float sums[kWarps * kWarpChannels];  // FC1's, as [split][channel]
    float weight;
    int expert;
    alignas(16) uint4 input[];
  };

  // It does all that it can before the expert is known.
  __device__ __forceinline__ TokenSlice(const NibbleMlp& mlp, int slice, Shared& shared)
      : mlp_(mlp),
        shared_(shared),
        lane_(threadIdx.x % 32),
        warp_(pinned(threadIdx.x / 32)),
        ring_(pinned(shared_address(shared.rings[warp_]))),
        channels_(mlp.activation.gated ? 2 * NIBBLE_SLICE : NIBBLE_SLICE),
        splits_(mlp.activation.gated ? kWarps / 4 : kWarps / 2),
        split_(mlp.activation.gated ? warp_ / 4 : warp_ / 2),
        fc1_(mlp.fc1, 0, slice * channels_ + warp_ * kWarpChannels - split_ * channels_, lane_, Eviction::kFirst),
        fc2_(mlp.fc2, 0, warp_ * kWarpChannels, lane_, Eviction::kFirst),
        fc1_step_(split_),
        fc2_step_(slice),
        fc2_left_(mlp.fc2.channels - warp_ * kWarpChannels),
        fc2_stride_(pinned(kWarps * kStrips * (mlp.fc2.depth / kStageDepth))),
        slice_(slice) {}

  // Starts the first loads.
  __device__ __forceinline__ void start(int expert) {
    fc1_.skip(expert);
    fc2_.skip(expert);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) load_next(stage);
    const NibbleWeights &fc1 = mlp_.fc1, &fc2 = mlp_.fc2;
    const int64_t first = int64_t{expert} * fc1.channels + slice_ * channels_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (fc1.multipliers) multipliers_[i] = pair_at(fc1.multipliers + first + own_pair(i));
      if (fc1.biases) biases_[i] = pair_at(fc1.biases + first + own_pair(i));
    }
    expert_ = expert;
#pragma unroll 1
    for (int channel = threadIdx.x * 8; channel < fc2.channels; channel += kWarps * 32 * 8) {
      if (fc2.multipliers) prefetch(fc2.multipliers + int64_t{expert} * fc2.channels + channel);
      if (adds_biases()) prefetch(fc2.biases + int64_t{expert} * fc2.channels + channel);
    }
  }

  // From the input in shared memory to the sums there.
  __device__ __forceinline__ void expand() {
    mlp_.fc1.prescaled ? expand<Unpacking::kPrescaled>() : expand<Unpacking::kByHalves>();
  }

  // From those sums and the weight beside them to a row of parts.
  __device__ __forceinline__ void contract(float* parts) {
    Fragments inner;
    const uint32_t own = activated();
#pragma unroll
    for (int i = 0; i < 8; ++i) inner[i / 2][i % 2] = __shfl_sync(kAllLanes, own, 4 * i + lane_ % 4);
    mlp_.fc2.prescaled ? contract<Unpacking::kPrescaled>(inner, parts) : contract<Unpacking::kByHalves>(inner, parts);
  }

 private:
  __device__ static float2 pair_at(const float* from) { return __ldg(reinterpret_cast<const float2*>(from)); }
  __device__ static void prefetch(const float* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }

  __device__ bool adds_biases() const { return slice_ == 0 && mlp_.fc2.biases; }

  // A lane activates two values: from two pairs of a gate and its up, or else from one pair, which it reads twice.
  __device__ int own_pair(int i) const { return mlp_.activation.gated ? 4 * lane_ + 2 * i : 2 * lane_; }

  // The first two lanes of a group store its channels, of one strip each.
  __device__ int own_channel() const { return lane_ % 2 * kStripChannels + lane_ / 4 * 2; }
  __device__ float2 own_sums(const float (&sums)[kStrips][4]) const {
    return lane_ % 2 ? float2{sums[1][0], sums[1][2]} : float2{sums[0][0], sums[0][2]};
  }

  template <bool kMayBeFc1 = true>
  __device__ __forceinline__ void load_next(int stage) {
    const uint32_t to = ring_ + stage * Weights::kBytes;
    if (kMayBeFc1 && fc1_step_ * kStageDepth < mlp_.fc1.depth) {
      fc1_.load(to, fc1_step_);
      fc1_step_ += splits_;
    } else if (fc2_left_ > 0) {
      // A strip's atoms and groups follow the previous strip's, so a later strip is as a greater depth.
      fc2_.load(to, fc2_step_);
      fc2_step_ += fc2_stride_;
      fc2_left_ -= kWarps * kWarpChannels;
    }
    cute::cp_async_fence();
  }

  // Adds the products of the ring's next stage.
  template <bool kIsFc1, Unpacking kUnpacking>
  __device__ __forceinline__ void multiply(Atoms<T, kCode, kStrips, kUnpacking>& atoms, const Fragments& b,
                                           float (&sums)[kStrips][4]) {
    cute::cp_async_wait<kStages - 2>();
    __syncwarp();
    load_next<kIsFc1>(reading_ == 0 ? kStages - 1 : reading_ - 1);
    const char* stage = static_cast<const char*>(__cvta_shared_to_generic(ring_ + reading_ * Weights::kBytes));
    atoms.load(stage, stage + Weights::kScalesAt, stage + Weights::zeros_at(kUnpacking));
    reading_ = reading_ + 1 == kStages ? 0 : reading_ + 1;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t a[kStrips][4];
      atoms.unpack(step, a);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        float (&d)[4] = sums[i];
        Mma::fma(d[0], d[1], d[2], d[3], a[i][0], a[i][1], a[i][2], a[i][3], b[step][0], b[step][1], d[0], d[1], d[2],
                 d[3]);
      }
    }
  }

  template <Unpacking kUnpacking>
  __device__ __forceinline__ void expand() {
    Atoms<T, kCode, kStrips, kUnpacking> atoms(mlp_.fc1, lane_, kMaxGroups, Weights::zero_stride(kUnpacking));
    float sums[kStrips][4] = {};
#pragma unroll 1
    for (int step = split_; step * kStageDepth < mlp_.fc1.depth; step += splits_) {
      Fragments b;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto& row = reinterpret_cast<const cute::uint128_t&>(shared_.input[8 * step + 4 * half + lane_ / 8]);
        cute::SM75_U32x4_LDSM_N::copy(row, b[2 * half][0], b[2 * half][1], b[2 * half + 1][0], b[2 * half + 1][1]);
      }
      multiply<true>(atoms, b, sums);
    }
    if (lane_ % 4 < 2) reinterpret_cast<float2&>(shared_.sums[warp_ * kWarpChannels + own_channel()]) = own_sums(sums);
  }

  // Every warp finds all 64 values, which spares a barrier.
  __device__ __forceinline__ uint32_t activated() const {
    float firsts[2], seconds[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float2 total{0, 0};
#pragma unroll
      for (int split = 0; split < kWarps / 2; ++split) {
        if (split >= splits_) break;
        const float2 part = reinterpret_cast<const float2&>(shared_.sums[split * channels_ + own_pair(i)]);
        total.x += part.x, total.y += part.y;
      }
      firsts[i] = total.x * multipliers_[i].x + biases_[i].x, seconds[i] = total.y * multipliers_[i].y + biases_[i].y;
    }
    if (mlp_.activation.gated) {
      activate<Smooth::kEither>(mlp_.activation, firsts, seconds);
    } else {
      firsts[1] = seconds[0];
      activate<Smooth::kEither>(mlp_.activation, firsts);
    }
    return round_pair<T>(firsts[0], firsts[1]);
  }

  template <Unpacking kUnpacking>
  __device__ __forceinline__ void contract(const Fragments& inner, float* parts) {
    Atoms<T, kCode, kStrips, kUnpacking> atoms(mlp_.fc2, lane_, kMaxGroups, Weights::zero_stride(kUnpacking));
    const float weight = shared_.weight;
    const int64_t own = int64_t{expert_} * mlp_.fc2.channels + own_channel();
    const bool has_multipliers = mlp_.fc2.multipliers, has_biases = adds_biases();
    const float *multipliers = mlp_.fc2.multipliers + own, *biases = mlp_.fc2.biases + own;
    parts += own_channel();
#pragma unroll 1
    for (int first = warp_ * kWarpChannels; first < mlp_.fc2.channels; first += kWarps * kWarpChannels) {
      const float2 multiplier = has_multipliers ? pair_at(multipliers + first) : float2{1, 1};
      const float2 bias = has_biases ? pair_at(biases + first) : float2{0, 0};
      float sums[kStrips][4] = {};
      multiply<false>(atoms, inner, sums);
      const float2 sum = own_sums(sums);
      const float2 part{(sum.x * multiplier.x + bias.x) * weight, (sum.y * multiplier.y + bias.y) * weight};
      if (lane_ % 4 < 2) reinterpret_cast<float2&>(parts[first]) = part;
    }
  }

  const NibbleMlp& mlp_;
  Shared& shared_;
  unsigned lane_, warp_;
  uint32_t ring_;
  // FC1's channels in the slice, and how its warps share the depth.
  int channels_, splits_, split_;
  Weights fc1_, fc2_;
  // What is loaded next.
  int fc1_step_, fc2_step_, fc2_left_;
  int fc2_stride_, slice_, expert_ = 0, reading_ = 0;
  float2 multipliers_[2] = {{1, 1}, {1, 1}}, biases_[2] = {};
};

}  // namespace nibble
