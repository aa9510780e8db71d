// The one GEMM launcher, dense and grouped. `Steps` is a family's way of multiplying one step of the depth.
#pragma once

#include "epilogue.hpp"
#include "launch.hpp"

namespace nibble {

template <class Tiling, class Steps>
struct Gemm {
  static constexpr int kSubGroups = Tiling::kRowGroups * Tiling::kColumnGroups * Tiling::kSplits;
  // The small register file lets twice as many threads wait for memory.
  static constexpr int kRegisters = Tiling::kFragments == 1 ? 128 : 256;

  static constexpr int kRows = Tiling::kRows, kChannels = Tiling::kChannels;

  static void run(const NibbleGemm& gemm, const sycl::group<2>& group) {
    const Place<Tiling> place(gemm, group);
    if (!(kInStep ? place.has_tile : place.has_work)) return;
    typename Tiling::Sums sums = {};
    multiply(gemm, place, sums);
    if constexpr (Tiling::kSplits > 1) add_splits(group, place.split, sums);
    // int8 rows have a scale per step, which is in the sums by now.
    if (place.has_work && place.split == 0) {
      finish(gemm, place, Steps::kInputBits == 16 ? gemm.row_scales : nullptr, sums);
    }
  }

 private:
  // Sub-groups that share weights keep in step, so that one's fetch is still cached when the others read it.
  static constexpr bool kInStep = Tiling::kRowGroups > 1;
  static constexpr int kStepsAhead = 3;

  static void multiply(const NibbleGemm& gemm, const Place<Tiling>& place, typename Tiling::Sums& sums) {
    const int count = ceil_div(gemm.weights.depth, Steps::kDepth), share = ceil_div(count, Tiling::kSplits);
    const int first = place.split * share, end = sycl::min(count, first + share);
    const Operands operands(gemm, place, Steps::kInputBits, Steps::kWeightBits);
    Prefetcher<Tiling, Steps> prefetcher(operands, place);
    Steps steps(gemm, place, operands, first);
    NIBBLE_UNROLL
    for (int ahead = 0; ahead < kStepsAhead; ++ahead) prefetcher.fetch(first + ahead);
#pragma nounroll
    for (int step = first; step < end; ++step) {
      if constexpr (kInStep) cute::barrier_arrive(ScopeWorkgroup);
      prefetcher.fetch(step + kStepsAhead);
      if (!kInStep || place.has_work) steps.multiply(step, sums);
      if constexpr (kInStep) cute::barrier_wait(ScopeWorkgroup);
    }
  }

  // In a fixed order, into the first sub-group's sums.
  static void add_splits(const sycl::group<2>& group, int split, typename Tiling::Sums& sums) {
    constexpr int kCount = Tiling::kStrips * Tiling::kFragments;
    auto& shared =
        *sycl::ext::oneapi::group_local_memory_for_overwrite<Fragment[Tiling::kSplits][kCount][kLanes]>(group);
    NIBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) shared[split][i][lane()] = sums[i % Tiling::kStrips][i / Tiling::kStrips];
    sycl::group_barrier(group);
    if (split > 0) return;
#pragma nounroll
    for (int other = 1; other < Tiling::kSplits; ++other) {
      NIBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i % Tiling::kStrips][i / Tiling::kStrips] += shared[other][i][lane()];
    }
  }
};

// `Name` derives from a Gemm, which gives that kernel a name of its own.
template <class Name>
void enqueue(void* queue, const NibbleGemm& gemm) {
  launch<Name>(*static_cast<sycl::queue*>(queue), gemm.tiles ? gemm.tile_slots : ceil_div(gemm.rows, Name::kRows),
               ceil_div(gemm.weights.channels, Name::kChannels), gemm);
}

}  // namespace nibble
