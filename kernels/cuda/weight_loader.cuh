// Copies one warp's quantized weights into a pipeline stage, with cp.async.
#pragma once

#include "row_loader.cuh"
#include "unpack.cuh"

namespace nibble {

template <int kBits, int kStrips>
class WeightLoader {
 public:
  // A stage holds the strips' codes, then their scales, then the zero points of short groups. Longer groups leave half
  // of each strip's room for scales free, so their zero points lie there, and come with the same copy.
  static constexpr int kScalesAt = kStrips * kAtomBytes<kBits>;
  static constexpr int kZerosAt = kScalesAt + kStrips * kMaxGroups * kGroupScaleBytes;
  static constexpr int kBytes = kZerosAt + kStrips * kMaxGroups * kGroupZeroBytes;

  __device__ static constexpr int zeros_at(Unpacking unpacking) {
    return unpacking == Unpacking::kBySteps ? kZerosAt : kScalesAt + kMaxGroups / 2 * kGroupScaleBytes;
  }
  // From one strip's to the next, in groups.
  __device__ static constexpr int zero_stride(Unpacking unpacking) {
    return unpacking == Unpacking::kBySteps ? kMaxGroups : kMaxGroups * kGroupScaleBytes / kGroupZeroBytes;
  }

  // Strips past the last one read it again; their sums are never stored.
  __device__ WeightLoader(const NibbleWeights& weights, int expert, int first_channel, unsigned lane, Eviction eviction)
      : weights_(weights), eviction_(eviction), lane_(lane), lane_offset_(pinned(lane * 16)) {
    const int strips = weights.channels / kStripChannels;
    const auto strip = [&](int i) {
      return int64_t{expert} * strips + min(first_channel / kStripChannels + i, strips - 1);
    };
    const int64_t strip_bytes = int64_t{weights.depth / kStageDepth} * kAtomBytes<kBits>;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      codes_[i] = pinned(static_cast<const char*>(weights.values) + strip(i) * strip_bytes + lane * 16);
    }
    // Eight lanes per strip copy its scales and zero points, 16 bytes each.
    first_group_ = strip(lane / 8) * weights.groups;
    const int part = lane % 8, groups = lane / 8 < kStrips ? groups_per_stage(weights) : 0;
    const bool takes_zeros = part >= kMaxGroups && !has_short_groups(weights);
    const char* terms = static_cast<const char*>(takes_zeros ? weights.zeros : weights.scales);
    group_bytes_ = pinned(takes_zeros ? kGroupZeroBytes : kGroupScaleBytes);
    terms_ = pinned(terms + first_group_ * group_bytes_ + (takes_zeros ? part - kMaxGroups : part) * 16);
    copies_terms_ = pinned<int>(takes_zeros ? weights.zeros && part - kMaxGroups < groups : part < 2 * groups);
  }

  // Moves to the same channels of a later expert. Not for short groups.
  __device__ void skip(unsigned experts) {
    const uint64_t strips = uint64_t{experts} * (static_cast<unsigned>(weights_.channels) / kStripChannels);
#pragma unroll
    for (const char*& codes : codes_) codes += strips * (weights_.depth * (kAtomBytes<kBits> / kStageDepth));
    terms_ += strips * (weights_.groups * group_bytes_);
  }

  __device__ void load(uint32_t stage, unsigned step) const {
    // The maximum is always the sum, and hides it: see copy_async.
    const uint32_t to = max(stage + lane_offset_, lane_offset_);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const char* atom = codes_[i] + uint64_t{step} * kAtomBytes<kBits>;
#pragma unroll
      for (int at = 0; at < kAtomBytes<kBits>; at += 512)
        copy_async(to + i * kAtomBytes<kBits> + at, atom + at, eviction_);
    }
    const unsigned group = step * kStageDepth >> weights_.group_shift;
    if (copies_terms_) copy_async(to + kScalesAt, advanced(terms_, group, group_bytes_), eviction_);
  }

  // The rest of a stage with short groups.
  __device__ void load_short_zeros(uint32_t stage, unsigned step) const {
    if (!weights_.zeros || lane_ / 8 >= kStrips || lane_ % 8 >= kMaxGroups) return;
    copy_async(stage + kZerosAt + (lane_ / 8 * kMaxGroups + lane_ % 8) * kGroupZeroBytes,
               weights_.zeros + (first_group_ + step * kMaxGroups + lane_ % 8) * kGroupZeroBytes);
  }

 private:
  static_assert(kStrips <= 4);

  const NibbleWeights& weights_;
  Eviction eviction_;
  unsigned lane_, lane_offset_, group_bytes_;
  const char* codes_[kStrips];
  const char* terms_;
  int64_t first_group_;
  int copies_terms_;
};

}  // namespace nibble
