// Copies one warp's quantized weights into a pipeline stage, with cp.async.
#pragma once

#include "row_loader.cuh"
#include "unpack.cuh"

namespace nibble {

template <int kBits, int kStrips>
class WeightLoader {
 public:
  // A stage holds the strips' codes, then their scales, then their zero points.
  static constexpr int kScalesAt = kStrips * kAtomBytes<kBits>;
  static constexpr int kZerosAt = kScalesAt + kStrips * kMostGroups * kGroupScaleBytes;
  static constexpr int kBytes = kZerosAt + kStrips * kMostGroups * kGroupZeroBytes;

  // Strips past the last one read it again; their sums are never stored.
  __device__ WeightLoader(const NibbleWeights& weights, int expert, int first_channel, unsigned lane)
      : weights_(weights), lane_(lane), lane_offset_(pinned(lane * 16)) {
    const int strips = weights.channels / kStripChannels;
    const auto strip = [&](int i) {
      return int64_t{expert} * strips + min(first_channel / kStripChannels + i, strips - 1);
    };
    const int64_t strip_bytes = int64_t{weights.depth / kStageDepth} * kAtomBytes<kBits>;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      codes_[i] = pinned(static_cast<const char*>(weights.values) + strip(i) * strip_bytes + lane * 16);
    }
    // Eight lanes per strip copy its scales, and then its zero points.
    const int64_t first_group = strip(lane / 8) * weights.groups;
    scales_ = pinned(static_cast<const char*>(weights.scales) + first_group * kGroupScaleBytes + lane % 8 * 16);
    zeros_ = weights.zeros + first_group * kGroupZeroBytes + lane % 8 * 16;
    groups_ = lane / 8 < kStrips ? groups_per_stage(weights) : 0;
    copies_scales_ = pinned<int>(lane % 8 < 2 * groups_);
  }

  template <bool kLifted>
  __device__ void load(uint32_t stage, unsigned step) const {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const char* atom = codes_[i] + uint64_t{step} * kAtomBytes<kBits>;
#pragma unroll
      for (int at = 0; at < kAtomBytes<kBits>; at += 512)
        copy_async(stage + lane_offset_ + i * kAtomBytes<kBits> + at, atom + at);
    }
    const uint64_t group = step * kStageDepth >> weights_.group_shift;
    if (copies_scales_) copy_async(stage + lane_offset_ + kScalesAt, scales_ + group * kGroupScaleBytes);
    if (!kLifted && weights_.zeros && lane_ % 8 < groups_) {
      copy_async(stage + kZerosAt + (lane_ / 8 * kMostGroups + lane_ % 8) * kGroupZeroBytes,
                 zeros_ + group * kGroupZeroBytes);
    }
  }

 private:
  static_assert(kStrips <= 4);

  const NibbleWeights& weights_;
  unsigned lane_, lane_offset_, groups_;
  const char* codes_[kStrips];
  const char* scales_;
  const uint8_t* zeros_;
  int copies_scales_;
};

}  // namespace nibble
