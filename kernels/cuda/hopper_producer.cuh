// The warpgroup that fills a Hopper block's stages.
#pragma once

#include "hopper_ring.cuh"

namespace nibble {

// Three warps have TMA copy a part of each stage: the codes, the scales with the zero points, and the rows. TMA cannot
// gather, so gathered rows are copied by the whole warpgroup instead.
template <class Gemm>
class Producer {
 public:
  __device__ Producer(const HopperArguments& arguments, char* shared, int warp)
      : arguments_(arguments), gemm_(arguments.gemm), ring_(shared), warp_(warp) {}

  __device__ static int arrivals(const NibbleGemm& gemm) {
    return (Gemm::kHasScales ? 2 : 1) + (Gemm::copies_rows(gemm) ? Gemm::kProducerThreads : 1);
  }

  __device__ __forceinline__ void run() {
    if (Gemm::copies_rows(gemm_)) return gather();
    if (threadIdx.x % 32 != 0 || warp_ > kRowWarp) return;
    if (warp_ == kRowWarp || !tiles_known_early(gemm_)) follow_previous();
    Schedule<Gemm> schedule(gemm_);
    for (Tile tile; schedule.next(tile);) {
      if (warp_ == kCodeWarp) fill([&](int step) { load_codes(tile, step); });
      if (Gemm::kHasScales && warp_ == kScaleWarp) fill([&](int step) { load_scales(tile, step); });
      if (warp_ == kRowWarp) fill([&](int step) { load_rows(tile, step); });
    }
  }

 private:
  static constexpr int kCodeWarp = 0, kScaleWarp = 1, kRowWarp = 2;

  __device__ __forceinline__ void gather() {
    const int thread = threadIdx.x % Gemm::kProducerThreads;
    follow_previous();
    Schedule<Gemm> schedule(gemm_);
    for (Tile tile; schedule.next(tile);) {
      const auto rows = input_loader<Gemm::kRows, Gemm::kProducerThreads>(gemm_, tile, thread);
      fill([&](int step) {
        // The first warps copy the most rows, so the last ones take the weights.
        if (warp_ == 3 && threadIdx.x % 32 == 0) load_codes(tile, step);
        if (Gemm::kHasScales && warp_ == 2 && threadIdx.x % 32 == 0) load_scales(tile, step);
        rows.load(shared_address(ring_.stage()), step);
        ring_.filled().arrive_after_copies();
      });
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  template <class Load>
  __device__ __forceinline__ void fill(Load load) {
#pragma unroll 1
    for (int step = Gemm::first_step(gemm_), end = Gemm::end_step(gemm_); step < end; ++step, ring_.advance()) {
      ring_.wait_until_emptied();
      load(step);
    }
  }

  __device__ int first_strip(const Tile& tile) const {
    return tile.expert * (gemm_.weights.channels / kStripChannels) + tile.first_channel / kStripChannels;
  }

  __device__ __forceinline__ void load_codes(const Tile& tile, int step) const {
    constexpr int kBytes = Gemm::kStripCodeBytes;
    ring_.filled().arrive_expecting(Gemm::kStrips * kBytes);
    char* const to = ring_.stage() + Gemm::kCodesAt;
    if constexpr (Gemm::kCode == Code::kFloat) {
      const int column = step * (kRowBytes / 4), pair = first_strip(tile) * (kStripChannels / 2);
      ring_.filled().copy_box(to, arguments_.codes, column, pair, eviction_);
      ring_.filled().copy_box(to + Gemm::kOddChannelsAt, arguments_.codes, gemm_.weights.depth / 2 + column, pair,
                              eviction_);
    } else {
      ring_.filled().copy_box(to, arguments_.codes, step * (kBytes / 4), first_strip(tile), eviction_);
    }
  }

  __device__ __forceinline__ void load_scales(const Tile& tile, int step) const {
    const NibbleWeights& weights = gemm_.weights;
    const int group = step * kStageDepth >> weights.group_shift, strip = first_strip(tile);
    Barrier& filled = ring_.filled();
    filled.arrive_expecting(Gemm::kStrips * groups_per_stage(weights) *
                            (kGroupScaleBytes + (weights.zeros ? kGroupZeroBytes : 0)));
    filled.copy_box(ring_.stage() + Gemm::kScalesAt, arguments_.scales, group * (kGroupScaleBytes / 4), strip,
                    eviction_);
    if (weights.zeros)
      filled.copy_box(ring_.stage() + Gemm::kZerosAt, arguments_.zeros, group * (kGroupZeroBytes / 4), strip,
                      eviction_);
  }

  __device__ __forceinline__ void load_rows(const Tile& tile, int step) const {
    const int rows = gemm_.tiles ? ceil_div(tile.rows, Gemm::kShortBoxRows) * Gemm::kShortBoxRows : Gemm::kRows;
    ring_.filled().arrive_expecting(rows * kRowBytes);
#pragma unroll 1
    for (int row = 0; row < rows; row += arguments_.input_box_rows) {
      ring_.filled().copy_box(ring_.stage() + row * kRowBytes, arguments_.input, step * (kRowBytes / 4),
                              tile.first_row + row, Eviction::kNormal);
    }
  }

  const HopperArguments& arguments_;
  const NibbleGemm& gemm_;
  Ring<Gemm> ring_;
  int warp_;
  const Eviction eviction_ = Gemm::Tiles::weight_eviction(gemm_);
};

}  // namespace nibble
