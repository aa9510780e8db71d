// A norm's projections in a launch of their own. They have so few tiles that a GEMM would leave most of the GPU idle,
// and walk the depth step by step. Here a block's warps share the depth, and read it straight into registers.
#pragma once

#include "aligned_vec.cuh"
#include "decoder.cuh"

namespace nibble::normalizing {

// A block has so many rows, and as many channels.
constexpr int kTile = 16, kTileWarps = 16;
// The columns that a warp reads at once. Four lanes share a row, which may be in any order if both operands agree.
constexpr int kStep = 4 * kVecSize;

__host__ __device__ inline int all_channels(const NibbleNorm& norm) { return norm.channels[0] + norm.channels[1]; }

template <int kType>
__device__ __forceinline__ void store_projection(const NibbleNorm& norm, int64_t row, int channel, float value) {
  const int which = channel >= norm.channels[0];
  store_float(norm.projections[which], kType, row * norm.channels[which] + channel - which * norm.channels[0], value);
}

// TF32 holds both 16-bit types exactly.
template <int kType>
__device__ __forceinline__ void widen_to_tf32(const Vec& vec, uint32_t (&words)[kVecSize]) {
  float values[kVecSize];
  widen(vec, kType, values);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) words[i] = kType == NIBBLE_F32 ? to_tf32(values[i]) : __float_as_uint(values[i]);
}

template <int kType, int kWeightType>
__global__ void __launch_bounds__(kTileWarps * 32) projection_kernel(const __grid_constant__ NibbleNorm norm) {
  constexpr int kBatch = kType == NIBBLE_F32 ? 2 : 3, kStride = kTileWarps * kStep;
  const int channels = all_channels(norm), per_row = ceil_div(channels, kTile), width = norm.width;
  const int first_row = blockIdx.x / per_row * kTile, first_channel = blockIdx.x % per_row * kTile;
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, own_column = threadIdx.x % 4 * kVecSize;
  // Rows and channels past the last one read it again.
  int64_t rows_at[2], weights_at[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows_at[half] = int64_t{min(first_row + line + 8 * half, static_cast<int>(norm.rows) - 1)} * width;
    weights_at[half] = int64_t{min(first_channel + line + 8 * half, channels - 1)} * width;
    for (int column = warp * kStep + own_column; column < width; column += kStride) {
      prefetch(norm.weights, kWeightType, weights_at[half] + column);
    }
  }
  const int row = first_row + threadIdx.x / kTile, channel = first_channel + threadIdx.x % kTile;
  const bool has_result = threadIdx.x < kTile * kTile && row < norm.rows && channel < channels;
  float result = has_result ? load_early(norm.biases + channel) : 0.0f;
  follow_previous();

  float sums[2][4] = {};
  for (int start = warp * kStep; start < width; start += kBatch * kStride) {
    Vec inputs[kBatch][2] = {}, weights[kBatch][2] = {};
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int column = start + step * kStride + own_column;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (column < width) inputs[step][half] = fetch_aligned(norm.outputs[0], kType, rows_at[half] + column);
        if (column < width) weights[step][half] = fetch_aligned(norm.weights, kWeightType, weights_at[half] + column);
      }
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      uint32_t upper[kVecSize], lower[kVecSize], right[kVecSize];
      widen_to_tf32<kType>(inputs[step][0], upper), widen_to_tf32<kType>(inputs[step][1], lower);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        widen_to_tf32<kWeightType>(weights[step][half], right);
#pragma unroll
        for (int i = 0; i < kVecSize; i += 2) {
          multiply_add<NIBBLE_F32>(sums[half], {upper[i], lower[i], upper[i + 1], lower[i + 1]}, right[i],
                                   right[i + 1]);
        }
      }
    }
  }

  const auto part = [](int of_warp, int at) -> float& { return shared<float>((of_warp * kTile * kTile + at) * 4); };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    part(warp, (line + i % 4 / 2 * 8) * kTile + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) = sums[i / 4][i % 4];
  }
  __syncthreads();
  if (!has_result) return;
#pragma unroll
  for (int other = 0; other < kTileWarps; ++other) result += part(other, threadIdx.x);
  store_projection<kType>(norm, row, channel, result);
}

template <int kType>
cudaError_t launch_projections(const NibbleNorm& norm, const Target& target) {
  const int64_t blocks = ceil_div(norm.rows, kTile) * ceil_div(all_channels(norm), kTile);
  return with_type(norm.weight_type, [&](auto type) {
    constexpr int kBytes = kTileWarps * kTile * kTile * sizeof(float);
    return launch<projection_kernel<kType, decltype(type)::value>>(target, blocks, kTileWarps * 32, kBytes, norm);
  });
}

}  // namespace nibble::normalizing
