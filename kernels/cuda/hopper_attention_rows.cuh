// One warp's 16 queries in Hopper's attention. A tile's softmax is computed while the tensor cores multiply the values
// of the tile before it.
//
// Element 4b + 2h + j of a product is lane 4g + t's column 8b + 2t + j in row 8h + g.
#pragma once

#include "hopper_attention_ends.cuh"

namespace nibble::attending {

// CuTe's wgmma atom for 64 queries times `kKeys` keys, both from shared memory.
template <class T, int kKeys>
struct ScoreWgmma;

// clang-format off
#define NIBBLE_WGMMAS(n) \
  template <> struct ScoreWgmma<__half, n> : gmma::MMA_64x##n##x16_F32F16F16_SS<gmma::Major::K, gmma::Major::K> {}; \
  template <> struct ScoreWgmma<__nv_bfloat16, n> : gmma::MMA_64x##n##x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K> {};
NIBBLE_WGMMAS(32) NIBBLE_WGMMAS(64) NIBBLE_WGMMAS(80) NIBBLE_WGMMAS(128)
#undef NIBBLE_WGMMAS

template <class Shape>
class WarpRows {
  // clang-format on
  static constexpr int kType = Shape::kType, kKeys = Shape::kKeys, kBoxes = Shape::kBoxes;
  static constexpr int kOwnBoxes = Shape::kOwnBoxes;
  using T = std::conditional_t<kType == NIBBLE_F16, __half, __nv_bfloat16>;
  // The values' depth runs down their rows.
  using ValueProduct = std::conditional_t<kIsHalf<T>, gmma::MMA_64x64x16_F32F16F16_RS<gmma::Major::K, gmma::Major::MN>,
                                          gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>>;

 public:
  __device__ __forceinline__ WarpRows(const NibbleAttention& a, const Group& group, const HopperTile& tile,
                                      const Stages<Shape>& stages, int warp)
      : a_(a), tile_(tile), stages_(stages), ends_(a, group, tile, stages.queries(), warp) {}

  __device__ __forceinline__ void run() {
    uint32_t sinks[2] = {};
    if (a_.sinks)
      sinks[0] = fetch_one(a_.sinks, kType, ends_.head_of(own_row(0))),
      sinks[1] = fetch_one(a_.sinks, kType, ends_.head_of(own_row(1)));
    if (tile_.key_tiles > 0) {
      ends_.load_queries();
      attend();
    }
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Partial sink = sink_of(a_, to_float(sinks[half], kType));
      const float sink_weight = sink.weight > 0 ? power_of_two(sink.largest - largest_[half]) : 0.0f;
      const float total = sum_over_lanes(totals_[half], 4) + sink_weight;
      factors[half] = total == 0 ? 0.0f : 1.0f / total;
    }
    ends_.write_output(sums_, factors);
  }

 private:
  // Among the warp's.
  static __device__ int own_row(int half) { return half * 8 + threadIdx.x % 32 / 4; }

  __device__ __forceinline__ void attend() {
    // Relative to the first key, and to this lane's first column.
    const int offset = tile_.sequence.held + 1 - tile_.first_key - threadIdx.x % 4 * 2;
    int ends[2] = {offset + ends_.token_of(own_row(0)), offset + ends_.token_of(own_row(1))};
    if (const int unseen = tile_.sequence.held + 1 - a_.window - tile_.first_key; unseen > 0) {
      stages_.await(0, kValuesPart);
      clear_values(0, 0, unseen);
    }
    float scores[kKeys / 2], fades[2];
    start_scores(0, scores);
    cute::warpgroup_wait<0>();
    to_weights(0, ends, scores, fades);
    round_weights(scores);
#pragma unroll 1
    for (int tile = 1; tile < tile_.key_tiles; ++tile) {
      ends[0] -= kKeys, ends[1] -= kKeys;
      start_scores(tile, scores);
      stages_.await(tile - 1, kValuesPart);
      start_values(tile - 1);
      cute::warpgroup_wait<1>();
      to_weights(tile, ends, scores, fades);
      finish_values(tile - 1);
#pragma unroll
      for (int i = 0; i < 32 * kOwnBoxes; ++i) sums_[i / 32][i % 32] *= fades[i / 2 % 2];
      round_weights(scores);
    }
    const int last = tile_.key_tiles - 1;
    stages_.await(last, kValuesPart);
    const int written = tile_.sequence.held + tile_.sequence.fresh - tile_.first_key - last * kKeys;
    if (written < kKeys) clear_values(last, written, kKeys);
    start_values(last);
    finish_values(last);
  }

  __device__ __forceinline__ void start_scores(int tile, float (&scores)[kKeys / 2]) {
    stages_.await(tile, kKeysPart);
    const uint64_t keys = rows_descriptor(stages_.at(tile, kKeysPart));
    uint64_t queries = rows_descriptor(stages_.queries() + ends_.row_group() * 64 * kRowBytes);
    // Or each step's descriptor would take two registers throughout.
    if constexpr (kBoxes > 2) asm volatile("" : "+l"(queries));
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4 * kBoxes; ++step) {
      const auto at = [&](int box_bytes) { return (step / 4 * box_bytes + step % 4 * 32) / 16; };
      multiply_keys(queries + at(Shape::kQueryBoxBytes), keys + at(Shape::kBoxBytes), scores, step > 0,
                    std::make_index_sequence<kKeys / 2>{});
    }
    cute::warpgroup_commit_batch();
  }

  template <size_t... kIndex>
  static __device__ __forceinline__ void multiply_keys(uint64_t queries, uint64_t keys, float* scores, bool add,
                                                       std::index_sequence<kIndex...>) {
    ScoreWgmma<T, kKeys>::fma(queries, keys, scores[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }

  __device__ __forceinline__ void start_values(int tile) {
    const uint64_t values = rows_descriptor(stages_.at(tile, kValuesPart) + ends_.first_box() * Shape::kBoxBytes);
    fence(weights_), fence(sums_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kKeys / 16 * kOwnBoxes; ++i) {
      const int step = i / kOwnBoxes, box = i % kOwnBoxes;
      const uint64_t rows = values + (box * Shape::kBoxBytes + step * 16 * kRowBytes) / 16;
      spread<ValueProduct>(weights_[step], rows, sums_[box], true, std::make_index_sequence<32>{});
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void finish_values(int tile) {
    cute::warpgroup_wait<0>();
    fence(weights_), fence(sums_);
    stages_.release(tile, kValuesPart);
  }

  // Rows that no query sees may be NaN, which a weight of 0 would not hide. Each warpgroup clears them for itself.
  __device__ __forceinline__ void clear_values(int tile, int first, int end) const {
    for (int at = first * kRowBytes + threadIdx.x % 128 * 16; at < end * kRowBytes; at += 128 * 16) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        *reinterpret_cast<uint4*>(stages_.at(tile, kValuesPart) + box * Shape::kBoxBytes + at) = {};
      }
    }
    ends_.show_to_tensor_cores();
  }

  // `fades` bring the earlier sums to the scale of the new largest scores.
  __device__ __forceinline__ void to_weights(int tile, const int (&ends)[2], float (&scores)[kKeys / 2],
                                             float (&fades)[2]) {
    fence(scores);
    if (const uint32_t holes = stages_.holes(tile); holes != 0) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (holes >> i / 8 & 1) scores[i] = -INFINITY;
      }
    }
    stages_.release(tile, kKeysPart);
    // The second row is never the earlier one.
    if (__any_sync(kAllLanes, ends[0] < kKeys || ends[1] > a_.window)) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const unsigned behind = ends[i / 2 % 2] - 1 - (i / 4 * 8 + i % 2);
        if (behind >= static_cast<unsigned>(a_.window)) scores[i] = -INFINITY;
      }
    }
    const float factor = a_.scale * kLog2E;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float left = scores[2 * half], right = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kKeys / 2; i += 4)
        left = fmaxf(left, scores[i]), right = fmaxf(right, scores[i + 1]);
      float largest = fmaxf(left, right);
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      largest = fmaxf(largest * factor, largest_[half]);
      fades[half] = power_of_two(largest_[half] - largest);
      largest_[half] = largest;
      totals_[half] *= fades[half];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], factor, -largest_[i / 2 % 2]));
      totals_[i / 2 % 2] += scores[i];
    }
    fence(scores);
  }

  __device__ __forceinline__ void round_weights(const float (&scores)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights_[i / 4][i % 4] = round_pair<T>(scores[2 * i], scores[2 * i + 1]);
  }

  const NibbleAttention& a_;
  const HopperTile& tile_;
  const Stages<Shape>& stages_;
  const WarpEnds<Shape> ends_;
  uint32_t weights_[kKeys / 16][4];
  float sums_[kOwnBoxes][32] = {};
  float largest_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};  // of this lane's keys only
};

}  // namespace nibble::attending
