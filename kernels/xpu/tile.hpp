// How a work-group's tile is shared among its sub-groups.
#pragma once

#include "atoms.hpp"
#include "nibble_kernels.h"

namespace nibble {

// `kDown` by `kAcross` sub-groups cover the tile, and `kDeep` of those layouts share the depth.
template <int kTileRows, int kTileChannels, int kDown, int kAcross, int kDeep>
struct Tiling {
  static constexpr int kRows = kTileRows, kChannels = kTileChannels;
  static constexpr int kRowGroups = kDown, kColumnGroups = kAcross, kSplits = kDeep;
  static constexpr int kOwnRows = kRows / kDown, kFragments = kOwnRows / kFragmentRows;
  static constexpr int kStrips = kChannels / kAcross / kLanes;
  static_assert(kStrips == 2 || kStrips == 4, "a gate pairs strips, and channels are padded to four of them");
  static_assert(kSplits == 1 || kDown * kAcross == 1, "sub-groups that share the depth must all have work");

  using Sums = Fragment[kStrips][kFragments];
};

// One sub-group's part of a GEMM.
template <class Tiling>
struct Place {
  int down, across, split;
  int first_row;
  // Where the work-group's rows end.
  int end_row;
  int first_channel;
  // Counted through all experts. It is within the weights even if the sub-group has no work.
  int64_t first_strip;
  bool has_tile, has_work;

  Place(const NibbleGemm& gemm, const sycl::group<2>& group) {
    const int index = static_cast<int>(sub_group().get_group_linear_id());
    const int slot = static_cast<int>(group.get_group_id(0)), column = static_cast<int>(group.get_group_id(1));
    across = index % Tiling::kColumnGroups;
    down = index / Tiling::kColumnGroups % Tiling::kRowGroups;
    split = Tiling::kSplits == 1 ? 0 : index;
    const int before = slot * Tiling::kRows;
    const NibbleTile tile =
        gemm.tiles ? gemm.tiles[slot] : NibbleTile{0, before, sycl::min(Tiling::kRows, gemm.rows - before), 0};
    first_row = tile.first_row + down * Tiling::kOwnRows;
    end_row = tile.first_row + tile.rows;
    first_channel = column * Tiling::kChannels + across * Tiling::kStrips * kLanes;
    const bool has_channels = first_channel < gemm.weights.channels;
    first_strip = (int64_t{tile.expert} * gemm.weights.channels + (has_channels ? first_channel : 0)) / kLanes;
    has_tile = tile.rows > 0;
    has_work = has_channels && first_row < end_row;
  }
};

// The matrices that a sub-group reads. Its strips of weights lie one below the other, each `strip_lines` high.
struct Operands {
  Surface input, weights;
  int strip_lines;

  template <class Tiling>
  Operands(const NibbleGemm& gemm, const Place<Tiling>& place, int input_bits, int weight_bits)
      : strip_lines(gemm.weights.depth * weight_bits / 32) {
    const int row_bytes = gemm.input_stride * (input_bits / 8);
    input = {gemm.input, row_bytes, place.end_row, row_bytes};
    weights = {static_cast<const char*>(gemm.weights.values) + place.first_strip * strip_lines * kLineBytes, kLineBytes,
               Tiling::kStrips * strip_lines, kLineBytes};
  }
};

// Brings the operands of one step into the cache. Sub-groups that read the same data each fetch a share of it.
template <class Tiling, class Steps>
class Prefetcher {
  static constexpr int kLines = Steps::kDepth * Steps::kWeightBits / 32;
  static constexpr int kLineShare = Tiling::kStrips * kLines / Tiling::kRowGroups;
  static constexpr int kLinesAtOnce = kLineShare < kLines ? kLineShare : kLines;
  static constexpr int kRowShare = Tiling::kOwnRows / Tiling::kColumnGroups;
  static constexpr int kRowElements = 512 / Steps::kInputBits;

 public:
  Prefetcher(const Operands& operands, const Place<Tiling>& place)
      : input_(operands.input),
        weights_(operands.weights),
        strip_lines_(operands.strip_lines),
        row_(place.first_row + place.across * kRowShare),
        line_(place.down * kLineShare / kLines * strip_lines_ + place.down * kLineShare % kLines) {}

  void fetch(int step) {
    NIBBLE_UNROLL
    for (int k = 0; k < Steps::kDepth; k += kRowElements) input_.prefetch(step * Steps::kDepth + k, row_);
    NIBBLE_UNROLL
    for (int i = 0; i < kLineShare / kLinesAtOnce; ++i) weights_.prefetch(0, line_ + i * strip_lines_ + step * kLines);
  }

 private:
  Block<cute::XE_PREFETCH_2D<Steps::kInputBits, kRowShare, kRowElements>> input_;
  Block<cute::XE_PREFETCH_2D<32, kLinesAtOnce, kLanes>> weights_;
  int strip_lines_, row_, line_;
};

}  // namespace nibble
