// The scales and zero points of a sub-group's strips.
#pragma once

#include "tile.hpp"

namespace nibble {

// `Scales` and `Zeros` are what a lane reads of a group at once: one channel's, or those of channels c and c + 8.
template <class Scales, class Zeros>
class Groups {
  static constexpr int kParts = kLanes / sizeof(Zeros);

 public:
  Groups(const NibbleWeights& weights, int64_t first_strip, int part)
      : scales_(static_cast<const Scales*>(weights.scales) + first_strip * weights.groups * kParts),
        zeros_(reinterpret_cast<const Zeros*>(weights.zeros) + first_strip * weights.groups * kParts),
        part_(part),
        shift_(weights.group_shift),
        count_(weights.groups) {}

  // Past the last group, where activations are zero, these give the last one's.
  Scales scales(int strip, int depth) const { return scales_[index(strip, depth)]; }
  Zeros zeros(int strip, int depth) const { return zeros_[index(strip, depth)]; }

 private:
  uint32_t index(int strip, int depth) const {
    return (strip * count_ + sycl::min(depth >> shift_, count_ - 1)) * kParts + part_;
  }

  const Scales* scales_;
  const Zeros* zeros_;
  int part_, shift_, count_;
};

}  // namespace nibble
