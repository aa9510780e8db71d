// RMS normalization of a residual sum. A block takes a row.
#include "decoder.cuh"
#include "octet.cuh"

namespace nibble {
namespace normalizing {

constexpr int kMostThreads = 512;

// Zero past the row's end.
template <int kType>
__device__ __forceinline__ void add_up(const NibbleNorm& norm, int64_t column, float (&sums)[kOctet]) {
  const int64_t row = blockIdx.x;
  const int count = octet_count(norm.width - column);
  const Octet input = fetch(norm.input, kType, row * norm.width + column, count);
  const Octet skip = norm.skip ? fetch(norm.skip, kType, row % norm.skip_rows * norm.width + column, count) : Octet{};
  const Octet bias = norm.bias ? fetch(norm.bias, kType, column, count) : Octet{};
  float skips[kOctet], biases[kOctet];
  widen(input, kType, sums);
  widen(skip, kType, skips);
  widen(bias, kType, biases);
  const float skip_scale = norm.skip ? norm.skip_scale : 0.0f;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    sums[i] = i < count ? fmaf(sums[i], norm.input_scale, skips[i] * skip_scale) + biases[i] : 0.0f;
  }
}

__device__ __forceinline__ float sum_over_block(float value) {
  value = sum_over_lanes(value, 32);
  if (threadIdx.x % 32 == 0) shared<float>(threadIdx.x / 32 * sizeof(float)) = value;
  __syncthreads();
  float sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) sum += shared<float>(warp * sizeof(float));
  return sum;
}

// A thread keeps its first octet in registers, and reads any others twice.
template <int kType>
__global__ void __launch_bounds__(kMostThreads) norm_kernel(const __grid_constant__ NibbleNorm norm) {
  follow_previous();
  const int64_t first = threadIdx.x * kOctet, step = blockDim.x * kOctet;
  Octet gain = fetch(norm.gain, kType, first, octet_count(norm.width - first));
  float sums[kOctet], squares = 0;
  add_up<kType>(norm, first, sums);
#pragma unroll
  for (const float sum : sums) squares += sum * sum;
  for (int64_t column = first + step; column < norm.width; column += step) {
    float more[kOctet];
    add_up<kType>(norm, column, more);
#pragma unroll
    for (const float sum : more) squares += sum * sum;
  }
  const float factor = 1.0f / sqrtf(sum_over_block(squares) / norm.width + norm.epsilon);

  for (int64_t column = first; column < norm.width; column += step) {
    const int count = octet_count(norm.width - column);
    if (column != first) {
      gain = fetch(norm.gain, kType, column, count);
      add_up<kType>(norm, column, sums);
    }
    float results[kOctet];
    widen(gain, kType, results);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) results[i] *= sums[i] * factor;
    const int64_t at = int64_t{blockIdx.x} * norm.width + column;
    put(norm.output, kType, at, narrow(results, kType), count);
    if (norm.sum) put(norm.sum, kType, at, narrow(sums, kType), count);
  }
}

}  // namespace normalizing

cudaError_t launch_norm(const NibbleNorm& norm, const Target& target) {
  using namespace normalizing;
  const int warps = norm.width < kMostThreads * kOctet ? ceil_div(norm.width, 32 * kOctet) : kMostThreads / 32;
  return with_type(norm.type, [&](auto type) {
    return launch<norm_kernel<decltype(type)::value>>(target, norm.rows, warps * 32, warps * sizeof(float), norm);
  });
}

}  // namespace nibble
