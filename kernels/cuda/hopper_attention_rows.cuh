// One warp's 16 queries in Hopper's attention. A tile's softmax is computed while the tensor cores multiply the values
// of the tile before it.
//
// Element 4b + 2h + j of a product is lane 4g + t's column 8b + 2t + j in row 8h + g.
#pragma once

#include "hopper_attention_stages.cuh"

namespace nibble::attending {

template <class Shape>
class WarpRows {
  static constexpr int kType = Shape::kType, kKeys = Shape::kKeys, kBoxes = Shape::kBoxes;
  using T = std::conditional_t<kType == NIBBLE_F16, __half, __nv_bfloat16>;
  using ScoreProduct = std::conditional_t<kIsHalf<T>, gmma::MMA_64x128x16_F32F16F16_SS<gmma::Major::K, gmma::Major::K>,
                                          gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>>;
  // The values' depth runs down their rows.
  using ValueProduct = std::conditional_t<kIsHalf<T>, gmma::MMA_64x64x16_F32F16F16_RS<gmma::Major::K, gmma::Major::MN>,
                                          gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>>;

 public:
  __device__ __forceinline__ WarpRows(const NibbleAttention& a, const QueryTile& tile, const Stages<Shape>& stages,
                                      int warp)
      : a_(a), tile_(tile), stages_(stages), warp_(warp) {}

  __device__ __forceinline__ void run() {
    if (tile_.key_tiles > 0) {
      load_queries();
      attend();
    }
    write();
  }

 private:
  __device__ int group() const { return a_.heads / a_.kv_heads; }
  __device__ int head_of(int row) const { return tile_.cache_head % a_.kv_heads * group() + row % group(); }
  __device__ int own_row(int half) const { return tile_.first_row + warp_ * 16 + half * 8 + threadIdx.x % 32 / 4; }

  __device__ __forceinline__ void load_queries() {
    constexpr int kRowLanes = Shape::kHeadDim / kVecSize;
    const int lane = threadIdx.x % 32, column = lane % kRowLanes * kVecSize;
    char* const rows = stages_.queries() + column / 64 * Shape::kQueryBoxBytes + warp_ * 16 * kRowBytes;
#pragma unroll 2
    for (int i = lane / kRowLanes; i < 16; i += 32 / kRowLanes) {
      const int row = tile_.first_row + warp_ * 16 + i, token = row / group();
      const Head head = query_head(a_, tile_.sequence, tile_.batch, token, head_of(row));
      const bool wanted = token < tile_.sequence.fresh && column < a_.head_dim;
      const Vec vec = prepare_vec<kType>(a_, head, column, kRowLanes, wanted);
      const uint32_t (&words)[kVecSize] = vec.words;
      *reinterpret_cast<uint4*>(rows + swizzled(i, lane % 8)) = {words[0], words[1], words[2], words[3]};
    }
    show_to_tensor_cores();
  }

  __device__ __forceinline__ void attend() {
    // Relative to the first key, and to this lane's first column.
    const int offset = tile_.sequence.held + 1 - tile_.first_key - threadIdx.x % 4 * 2;
    int ends[2] = {offset + own_row(0) / group(), offset + own_row(1) / group()};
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
      for (int i = 0; i < 32 * kBoxes; ++i) sums_[i / 32][i % 32] *= fades[i / 2 % 2];
      round_weights(scores);
    }
    const int last = tile_.key_tiles - 1;
    stages_.await(last, kValuesPart);
    clear_unwritten_values(last);
    start_values(last);
    finish_values(last);
  }

  __device__ __forceinline__ void start_scores(int tile, float (&scores)[kKeys / 2]) {
    stages_.await(tile, kKeysPart);
    const uint64_t keys = rows_descriptor(stages_.at(tile, kKeysPart));
    const uint64_t queries = rows_descriptor(stages_.queries() + warp_ / 4 * 64 * kRowBytes);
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
    ScoreProduct::fma(queries, keys, scores[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }

  __device__ __forceinline__ void start_values(int tile) {
    const uint64_t values = rows_descriptor(stages_.at(tile, kValuesPart));
    fence(weights_), fence(sums_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kKeys / 16 * kBoxes; ++i) {
      const int step = i / kBoxes, box = i % kBoxes;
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

  // Rows past the sequence may be NaN, which a weight of 0 would not hide. Each warpgroup clears them for itself.
  __device__ __forceinline__ void clear_unwritten_values(int tile) const {
    const int written = tile_.sequence.held + tile_.sequence.fresh - tile_.first_key - tile * kKeys;
    if (written >= kKeys) return;
    for (int at = written * kRowBytes + threadIdx.x % 128 * 16; at < Shape::kBoxBytes; at += 128 * 16) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        *reinterpret_cast<uint4*>(stages_.at(tile, kValuesPart) + box * Shape::kBoxBytes + at) = {};
      }
    }
    show_to_tensor_cores();
  }

  // Returns once they see what the whole warpgroup has written to shared memory.
  __device__ __forceinline__ void show_to_tensor_cores() const {
    asm volatile("fence.proxy.async.shared::cta;\nbar.sync %0, 128;" ::"r"(1 + warp_ / 4) : "memory");
  }

  // `fades` bring the earlier sums to the scale of the new largest scores.
  __device__ __forceinline__ void to_weights(int tile, const int (&ends)[2], float (&scores)[kKeys / 2],
                                             float (&fades)[2]) {
    fence(scores);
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

  __device__ __forceinline__ void write() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row(half), token = row / group(), head = head_of(row);
      const float total = sum_over_lanes(totals_[half], 4);
      if (token >= a_.tokens) continue;
      const Partial sink = sink_of(a_, a_.sinks ? load_float(a_.sinks, kType, head) : 0.0f);
      const float factor = 1.0f / (total + (sink.weight > 0 ? power_of_two(sink.largest - largest_[half]) : 0.0f));
      T* const output =
          static_cast<T*>(a_.output) + ((int64_t{tile_.batch} * a_.tokens + token) * a_.heads + head) * a_.head_dim;
#pragma unroll
      for (int block = 0; block < 8 * kBoxes; ++block) {
        const float* pair = sums_[block / 8] + block % 8 * 4 + 2 * half;
        const uint32_t rounded = token < tile_.sequence.fresh ? round_pair<T>(pair[0] * factor, pair[1] * factor) : 0;
        store_if(block * 8 < a_.head_dim, output + block * 8 + threadIdx.x % 4 * 2, rounded);
      }
    }
  }

  const NibbleAttention& a_;
  const QueryTile& tile_;
  const Stages<Shape>& stages_;
  const int warp_;
  uint32_t weights_[kKeys / 16][4];
  float sums_[kBoxes][32] = {};
  float largest_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};  // of this lane's keys only
};

}  // namespace nibble::attending
