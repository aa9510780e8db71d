// How one warp's 16 queries enter Hopper's attention, and how their output leaves it. Both pass through the same rows
// of shared memory.
#pragma once

#include "attention_loader.cuh"
#include "hopper_attention_stages.cuh"

namespace nibble::attending {

template <class Shape>
class WarpEnds {
  static constexpr int kType = Shape::kType, kBoxes = Shape::kBoxes, kOwnBoxes = Shape::kOwnBoxes;

 public:
  __device__ __forceinline__ WarpEnds(const NibbleAttention& a, const Group& group, const HopperTile& tile,
                                      char* queries, int warp)
      : a_(a),
        group_(group),
        tile_(tile),
        queries_(queries),
        warp_(warp % (Shape::kRows / 16)),
        column_group_(warp / (Shape::kRows / 16)) {}

  // Which 64 of the tile's rows the warpgroup has, and where its columns start.
  __device__ int row_group() const { return warp_ / 4; }
  __device__ int first_box() const { return column_group_ * (kBoxes - kOwnBoxes); }

  // Of the warp's row `i`.
  __device__ int token_of(int i) const { return group_.token_of(tile_.first_row + warp_ * 16 + i); }
  __device__ int head_of(int i) const { return group_.head_of(tile_.first_row + warp_ * 16 + i, tile_.kv_head); }

  __device__ __forceinline__ void load_queries() const {
    constexpr int kLanes = std::min(Shape::kHeadDim / kPairSize, 16),
                  kPairs = ceil_div(Shape::kHeadDim, kLanes * kPairSize);
    constexpr int kStep = 32 / kLanes * Shape::kColumnGroups, kBatch = std::min(16 / kStep, 4 / kPairs);
    if (kBatch * kStep < 16 || a_.gate) prefetch_inputs();
#pragma unroll 1
    for (int first = (column_group_ * 32 + threadIdx.x % 32) / kLanes; first < 16; first += kBatch * kStep) {
      HeadLoader<kType, kPairs> loaders[kBatch];
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        const int i = first + turn * kStep;
        loaders[turn] = {a_, query(i), kLanes, token_of(i) < tile_.sequence.fresh};
        loaders[turn].template start<true>(a_);
      }
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        loaders[turn].finish(a_, [&](int column, const Vec& vec) {
          if (column < Shape::kHeadDim) *vec_at(first + turn * kStep, column) = words_of(vec);
        });
      }
    }
    show_to_tensor_cores();
  }

  // Returns once they see what all warpgroups of these rows have written to shared memory.
  __device__ __forceinline__ void show_to_tensor_cores() const {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    meet();
  }

  // `sums` are a product's, and `factors` those of this lane's two rows.
  __device__ __forceinline__ void write_output(const float (&sums)[kOwnBoxes][32], const float (&factors)[2]) const {
    meet();
#pragma unroll
    for (int i = 0; i < 16 * kOwnBoxes; ++i) {
      const int box = i / 16, half = i % 2;
      const float* pair = sums[box] + i % 16 * 2;
      uint4* const vec = vec_at(half * 8 + threadIdx.x % 32 / 4, i / 2 * 8) + first_box() * Shape::kQueryBoxBytes / 16;
      const uint32_t rounded = to_pair(pair[0] * factors[half], pair[1] * factors[half], kType);
      if (is_own(box)) reinterpret_cast<uint32_t*>(vec)[threadIdx.x % 4] = rounded;
    }
    __syncwarp();
    a_.gate ? write_lines<true>() : write_lines<false>();
    // The next tile's queries take these rows.
    Shape::kColumnGroups > 1 ? meet() : __syncwarp();
  }

 private:
  static __device__ uint4 words_of(const Vec& vec) { return {vec.words[0], vec.words[1], vec.words[2], vec.words[3]}; }

  __device__ Head query(int i) const { return query_head(a_, tile_.sequence, token_of(i), head_of(i)); }
  __device__ int64_t all_tokens(int i) const { return tile_.sequence.first + token_of(i); }
  // Whether the warpgroup is the first to compute this one of its boxes.
  __device__ bool is_own(int box) const { return first_box() + box >= column_group_ * kOwnBoxes; }

  __device__ uint4* vec_at(int i, unsigned column) const {
    const int at = column / 64 * Shape::kQueryBoxBytes + swizzled(warp_ * 16 + i, column / kVecSize % 8);
    return reinterpret_cast<uint4*>(queries_ + at);
  }

  __device__ __forceinline__ void meet() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + row_group()), "n"(128 * Shape::kColumnGroups) : "memory");
  }

  // For the later batches of queries, and for the end.
  __device__ __forceinline__ void prefetch_inputs() const {
    const int i = threadIdx.x % 16, angles = a_.rotary_size / 2;
    if (token_of(i) >= tile_.sequence.fresh) return;
    const Head head = query(i);
#pragma unroll 1
    for (int column = threadIdx.x % 32 / 16 * 64; column < a_.head_dim; column += 128) {
      prefetch(head.array, kType, head.first + column);
      prefetch(a_.gate, kType, gates_of(a_, all_tokens(i), head_of(i)) + column);
      if (column >= angles) continue;
      prefetch(a_.cosines, kType, int64_t{head.position} * angles + column);
      prefetch(a_.sines, kType, int64_t{head.position} * angles + column);
    }
  }

  // Eight lanes take a line.
  template <bool kIsGated>
  __device__ __forceinline__ void write_lines() const {
    constexpr int kBatch = kIsGated && kOwnBoxes > 4 ? 2 : 4;
    const auto column = [&](int box) -> int { return (first_box() + box) * 64 + threadIdx.x % 8 * kVecSize; };
    const auto exists = [&](int box) { return is_own(box) && column(box) < a_.value_dim; };
#pragma unroll 1
    for (int first = threadIdx.x % 32 / 8; first < 16; first += 4 * kBatch) {
      Vec gates[kBatch][kOwnBoxes] = {};
#pragma unroll
      for (int n = 0; kIsGated && n < kBatch * kOwnBoxes; ++n) {
        const int i = first + n / kOwnBoxes * 4, box = n % kOwnBoxes;
        const int64_t index = gates_of(a_, all_tokens(i), head_of(i)) + column(box);
        if (token_of(i) < tile_.sequence.fresh && exists(box))
          gates[n / kOwnBoxes][box] = fetch_vec<kType>(a_.gate, index);
      }
#pragma unroll
      for (int n = 0; n < kBatch * kOwnBoxes; ++n) {
        const int i = first + n / kOwnBoxes * 4, box = n % kOwnBoxes;
        uint4 words = token_of(i) < tile_.sequence.fresh && exists(box) ? *vec_at(i, column(box)) : uint4{};
        if constexpr (kIsGated) {
          float values[kVecSize];
          widen({{words.x, words.y, words.z, words.w}}, kType, values);
          apply_gates(gates[n / kOwnBoxes][box], kType, values);
          words = words_of(narrow(values, kType));
        }
        const int64_t index = output_of(a_, all_tokens(i), head_of(i)) + column(box);
        if (token_of(i) < tile_.sequence.tokens && exists(box))
          store(reinterpret_cast<uint4*>(static_cast<uint16_t*>(a_.output) + index), words);
      }
    }
  }

  const NibbleAttention& a_;
  const Group& group_;
  const HopperTile& tile_;
  char* const queries_;
  const int warp_;  // among those of its columns
  const int column_group_;
};

}  // namespace nibble::attending
