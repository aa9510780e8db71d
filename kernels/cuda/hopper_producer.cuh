// The warpgroup that fills a Hopper block's stages.
#pragma once

#include "hopper_ring.cuh"

namespace nibble {

// Copies the scales of int8 rows, a thread per row. A stage is one group deep.
template <class Gemm>
class GroupScaleLoader {
 public:
  __device__ GroupScaleLoader(const NibbleGemm& gemm, const Tile& tile, int thread) : thread_(thread) {
    static_assert(Gemm::kInputBytes == 2 ||
                  (Gemm::kRows <= Gemm::kProducerThreads && Gemm::kDepth == NIBBLE_INT8_GROUP));
    if (Gemm::kInputBytes == 2 || thread >= tile.rows) return;
    scales_ = gemm.row_scales + int64_t{input_row(gemm, tile.row(thread))} * (gemm.input_stride / NIBBLE_INT8_GROUP);
  }

  __device__ void load(uint32_t stage, int step) const {
    const uint32_t to = stage + Gemm::kRowScalesAt + thread_ * sizeof(float);
    if (scales_) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(scales_ + step));
  }

 private:
  int thread_;
  const float* scales_ = nullptr;
};

// Three warps have TMA copy a part of each stage: the codes, the scales with the zero points, and the rows. TMA cannot
// gather, so gathered rows are copied by the whole warpgroup instead.
template <class Gemm>
class Producer {
 public:
  __device__ Producer(const HopperArguments& arguments, char* shared, int warp)
      : arguments_(arguments), gemm_(arguments.gemm), ring_(shared), warp_(warp) {}

  __device__ static int arrivals(const NibbleGemm& gemm) {
    return 2 + (Gemm::copies_rows(gemm) ? Gemm::kProducerThreads : 1);
  }

  __device__ __forceinline__ void run() {
    if (Gemm::copies_rows(gemm_)) return gather();
    if (threadIdx.x % 32 != 0 || warp_ > kRowWarp) return;
    if (warp_ == kRowWarp || !tiles_known_early(gemm_)) follow_previous();
    Schedule<Gemm> schedule(gemm_);
    for (Tile tile; schedule.next(tile);) {
      if (warp_ == kCodeWarp) fill([&](int step) { load_codes(tile, step); });
      if (warp_ == kScaleWarp) fill([&](int step) { load_scales(tile, step); });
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
      const auto rows = input_loader<Gemm::kRows, Gemm::kProducerThreads>(gemm_, tile, thread, Gemm::kInputBytes);
      const GroupScaleLoader<Gemm> row_scales(gemm_, tile, thread);
      fill([&](int step) {
        // The first warps copy the most rows, so the last ones take the weights.
        if (warp_ == 3 && threadIdx.x % 32 == 0) load_codes(tile, step);
        if (warp_ == 2 && threadIdx.x % 32 == 0) load_scales(tile, step);
        rows.load(shared_address(ring_.stage()), step);
        row_scales.load(shared_address(ring_.stage()), step);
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
    ring_.filled().copy_box(ring_.stage() + Gemm::kCodesAt, arguments_.codes, step * (kBytes / 4), first_strip(tile),
                            eviction_);
  }

  __device__ __forceinline__ void load_scales(const Tile& tile, int step) const {
    const NibbleWeights& weights = gemm_.weights;
    const int group = step * Gemm::kDepth >> weights.group_shift, strip = first_strip(tile);
    Barrier& filled = ring_.filled();
    filled.arrive_expecting(Gemm::kStrips * groups_per_stage(weights, Gemm::kDepth) *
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
