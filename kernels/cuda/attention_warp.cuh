// One warp's share of flash attention: some columns of 16 queries, against tiles of keys and values in shared memory.
//
// In the result of a matrix multiplication, lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8.
#pragma once

#include "attention_softmax.cuh"

namespace nibble::attending {

template <class Form>
class WarpAttention {
  static constexpr int kType = Form::kType, kKeys = Form::kWarpKeys, kRowBytes = Form::kRowBytes;
  static constexpr int kColumns = Form::kHeadDim / Form::kColumnWarps, kHeadBytes = Form::kHeadBytes;
  // A multiplication takes 32 bytes of depth in every type, and its operands have the same layout in bytes.
  static constexpr int kSteps = kColumns * bytes_of(kType) / 32;
  using Scores = float[kKeys / 8][4];

 public:
  __device__ __forceinline__ explicit WarpAttention(int queries_at) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(queries_[step], queries_at + columns_at() + lane_ % 16 * kRowBytes + step * 32 + lane_ / 16 * 16);
      round_operands(queries_[step]);
    }
  }

  // Takes in kKeys rows of the cache, from `first_key` on. `visible` is for this lane's two queries.
  __device__ __forceinline__ void attend(const NibbleAttention& a, int keys_at, int values_at, int first_key,
                                         const Visible (&visible)[2], const Holes& holes) {
    Scores scores = {};
    multiply_keys(keys_at, scores);
    if constexpr (Form::kColumnWarps > 1) add_other_columns(scores);
    scale(a, scores);
    mask(first_key, visible, holes, scores);
    to_weights(scores);
    if constexpr (kType == NIBBLE_F32) {
      add_wide_values(values_at, scores);
    } else {
      add_narrow_values(values_at, scores);
    }
  }

  __device__ __forceinline__ void write(int partials_at) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row_at = partials_at + (lane_ / 4 + half * 8) * Form::kPartialPitch;
      const int sums_at = row_at + column_warp() * kColumns * 4 + lane_ % 4 * 8;
#pragma unroll
      for (int block = 0; block < kColumns / 8; ++block) {
        shared<float2>(sums_at + block * 32) = {sums_[block][2 * half], sums_[block][2 * half + 1]};
      }
      const float weight = sum_over_lanes(weights_[half], 4);
      if (lane_ % 4 == 0 && column_warp() == 0) shared<float2>(row_at + Form::kHeadDim * 4) = {largest_[half], weight};
    }
  }

 private:
  static __device__ __forceinline__ int column_warp() { return threadIdx.x / 32 % Form::kColumnWarps; }
  static __device__ __forceinline__ int columns_at() { return column_warp() * kColumns * bytes_of(kType); }

  // Of byte `lane_at + at`. Whole lines of `at` stay constants in the instructions.
  static __device__ __forceinline__ int in_tile(int row, int lane_at, int at) {
    return Form::in_tile(row, lane_at + at % 128) + at / 128 * 128;
  }

  // Tensor cores would truncate f32.
  static __device__ __forceinline__ void round_operands(uint32_t (&words)[4]) {
    if constexpr (kType == NIBBLE_F32) {
#pragma unroll
      for (uint32_t& word : words) word = to_tf32(__uint_as_float(word));
    }
  }

  // One load serves two steps of the depth, or where those are odd in number, two blocks of keys.
  __device__ __forceinline__ void multiply_keys(int keys_at, Scores& scores) const {
    constexpr int kNextBlock = kSteps % 2, kNextStep = 1 - kNextBlock;
    const int row = lane_ % 8 + lane_ / 16 * kNextBlock * 8;
    const int lane_at = columns_at() + lane_ / 8 % 2 * 16 + lane_ / 16 * kNextStep * 32;
#pragma unroll
    for (int step = 0; step < kSteps; step += 1 + kNextStep) {
#pragma unroll
      for (int block = 0; block < kKeys / 8; block += 1 + kNextBlock) {
        uint32_t keys[4];
        load_matrices(keys, keys_at + block * 8 * kHeadBytes + in_tile(row, lane_at, step * 32));
        round_operands(keys);
        multiply_add<kType>(scores[block], queries_[step], keys[0], keys[1]);
        multiply_add<kType>(scores[block + kNextBlock], queries_[step + kNextStep], keys[2], keys[3]);
      }
    }
  }

  // The warps that share out a head pass their scores through the rows of the queries, which are in registers by now.
  // All add in one order, so they agree to the bit.
  __device__ __forceinline__ void add_other_columns(Scores& scores) const {
    static_assert(Form::kThreads / 32 * kKeys / 8 <= Form::kRows && Form::kHeadDim * bytes_of(kType) >= 32 * 16);
    const auto slot = [&](int warp, int block) -> uint4& {
      return shared<uint4>((warp * kKeys / 8 + block) * kRowBytes + lane_ * 16);
    };
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      const float (&own)[4] = scores[block];
      slot(warp, block) = {__float_as_uint(own[0]), __float_as_uint(own[1]), __float_as_uint(own[2]),
                           __float_as_uint(own[3])};
    }
    __syncthreads();
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
#pragma unroll
      for (int other = 0; other < Form::kColumnWarps; ++other) {
        const uint4 part = slot(warp - column_warp() + other, block);
        const uint32_t words[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[block][i] = __uint_as_float(words[i]) + (other > 0 ? scores[block][i] : 0);
      }
    }
  }

  static __device__ __forceinline__ void scale(const NibbleAttention& a, Scores& scores) {
    float factor = a.scale * kLog2E;
    if (a.softcap != 0) {
      const float inner = a.scale / a.softcap;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = tanhf(scores[i / 4][i % 4] * inner);
      factor = a.softcap * kLog2E;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] *= factor;
  }

  __device__ __forceinline__ void mask(int first_key, const Visible (&visible)[2], const Holes& holes,
                                       Scores& scores) const {
    const auto key_of = [&](int i) -> int { return first_key + i / 4 * 8 + lane_ % 4 * 2 + i % 2; };
    if (holes.bits != 0) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (holes.hides(first_key, key_of(i))) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    // The second query is never the earlier one.
    if (first_key >= visible[1].first && first_key + kKeys <= visible[0].end) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int key = key_of(i), half = i % 4 / 2;
      if (key < visible[half].first || key >= visible[half].end) scores[i / 4][i % 4] = -INFINITY;
    }
  }

  // Also brings the running sums to the scale of the new largest score.
  __device__ __forceinline__ void to_weights(Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = largest_[half];
#pragma unroll
      for (const auto& block : scores) largest = fmaxf(largest, fmaxf(block[2 * half], block[2 * half + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      const float fade = power_of_two(largest_[half] - largest);
      largest_[half] = largest;
      weights_[half] *= fade;
      // The largest score seldom changes, and these warps have far more sums than scores.
      const bool fades = !Form::kDecodes || !Form::kIsWide || __ballot_sync(kAllLanes, fade != 1) != 0;
      if (fades) {
#pragma unroll
        for (auto& block : sums_) block[2 * half] *= fade, block[2 * half + 1] *= fade;
      }
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = power_of_two(score - largest);
        weights_[half] += score;
      }
    }
  }

  __device__ __forceinline__ void add_narrow_values(int values_at, const Scores& weights) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const float (&low)[4] = weights[2 * step], (&high)[4] = weights[2 * step + 1];
      const uint32_t left[4] = {to_pair(low[0], low[1], kType), to_pair(low[2], low[3], kType),
                                to_pair(high[0], high[1], kType), to_pair(high[2], high[3], kType)};
#pragma unroll
      for (int block = 0; block < kColumns / 8; block += 2) {
        const int at = in_tile(lane_ % 16, columns_at() + lane_ / 16 * 16, block * 16);
        uint32_t values[4];
        load_matrices<true>(values, values_at + step * 16 * kHeadBytes + at);
        multiply_add<kType>(sums_[block], left, values[0], values[1]);
        multiply_add<kType>(sums_[block + 1], left, values[2], values[3]);
      }
    }
  }

  // Lane t's depths, t and t + 4, stand for keys 2t and 2t + 1, whose weights it already has.
  __device__ __forceinline__ void add_wide_values(int values_at, const Scores& weights) {
#pragma unroll
    for (int step = 0; step < kKeys / 8; ++step) {
      const float (&own)[4] = weights[step];
      const uint32_t left[4] = {to_tf32(own[0]), to_tf32(own[2]), to_tf32(own[1]), to_tf32(own[3])};
#pragma unroll
      for (int block = 0; block < kColumns / 8; ++block) {
        const auto value = [&](int key) {
          const int at = in_tile(lane_ % 4 * 2 + key, columns_at() + lane_ / 4 * 4, block * 32);
          return to_tf32(shared<float>(values_at + step * 8 * kHeadBytes + at));
        };
        multiply_add<kType>(sums_[block], left, value(0), value(1));
      }
    }
  }

  const unsigned lane_ = threadIdx.x % 32;
  uint32_t queries_[kSteps][4];
  float sums_[kColumns / 8][4] = {};
  float largest_[2] = {kNoScore, kNoScore};
  float weights_[2] = {};  // of this lane's keys only
};

}  // namespace nibble::attending
