// The epilogue of the sm_80 kernels: from f32 sums, through scaling, bias and activation, to the output.
#pragma once

#include "activation.cuh"
#include "element.cuh"
#include "tile.cuh"

namespace nibble {

// Sums pass through shared memory as [row][channel], so that the stores are wide and partial sums can meet.
// The padding spreads the rows that a warp writes over the banks.
template <int kChannels>
constexpr int kSumStride = kChannels + 4;

// Each thread finishes four neighbouring channels, from `kSplits` partial sums that it adds in order.
template <class T, Smooth kSmooth, int kChannels, int kThreads, int kSplits = 1>
class TileEpilogue {
 public:
  __device__ TileEpilogue(const NibbleGemm& gemm, const Tile& tile) : gemm_(gemm), tile_(tile) {
    const NibbleWeights& weights = gemm.weights;
    const int64_t at =
        int64_t{tile.expert} * weights.channels + min(tile.first_channel + channel(), weights.channels - 4);
    if (weights.multipliers) multipliers_ = __ldg(reinterpret_cast<const float4*>(weights.multipliers + at));
    if (weights.biases) biases_ = __ldg(reinterpret_cast<const float4*>(weights.biases + at));
  }

  __device__ void finish(const float* sums, int split_stride = 0) const {
    for (int row = threadIdx.x / kThreadsPerRow; row < tile_.rows; row += kThreads / kThreadsPerRow) {
      const float* from = sums + row * kSumStride<kChannels> + channel();
      float4 total = *reinterpret_cast<const float4*>(from);
#pragma unroll
      for (int split = 1; split < kSplits; ++split) {
        const float4 part = *reinterpret_cast<const float4*>(from + split * split_stride);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      finish_row(tile_.row(row), total);
    }
  }

 private:
  static constexpr int kThreadsPerRow = kChannels / 4;
  static_assert(kThreads % kThreadsPerRow == 0);

  __device__ static int channel() { return threadIdx.x % kThreadsPerRow * 4; }

  __device__ void finish_row(int row, float4 sums) const {
    const float scale = gemm_.row_scales ? __ldcg(gemm_.row_scales + input_row(gemm_, row)) : 1;
    float values[] = {sums.x * multipliers_.x * scale + biases_.x, sums.y * multipliers_.y * scale + biases_.y,
                      sums.z * multipliers_.z * scale + biases_.z, sums.w * multipliers_.w * scale + biases_.w};
    const int first = tile_.first_channel + channel();
    if (gemm_.activation.gated) {
      float gates[] = {values[0], values[2]};
      activate<kSmooth>(gemm_.activation, gates, {values[1], values[3]});
      return store(row, first / 2, gates);
    }
    activate<kSmooth>(gemm_.activation, values);
    store(row, first, values);
  }

  template <int kCount>
  __device__ void store(int row, int column, const float (&values)[kCount]) const {
    const int64_t at = int64_t{row} * gemm_.output_stride + column;
    const int count = gemm_.output_stride - column;
    if (gemm_.output_type == NIBBLE_F32) return store_floats(static_cast<float*>(gemm_.output) + at, values, count);
    store_floats(static_cast<T*>(gemm_.output) + at, values, count);
  }

  const NibbleGemm& gemm_;
  const Tile& tile_;
  float4 multipliers_{1, 1, 1, 1}, biases_{0, 0, 0, 0};
};

}  // namespace nibble
