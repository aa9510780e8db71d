// RMS normalization of a residual sum. A block takes a row; with a router, one logit of a row.
#include "decoder.cuh"
#include "octet.cuh"

namespace nibble {
namespace normalizing {

constexpr int kMostThreads = 512;

// Zero past the row's end.
template <int kType>
__device__ __forceinline__ void add_up(const NibbleNorm& norm, int64_t row, int64_t column, float (&sums)[kOctet]) {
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

// Each `turn` has its own shared memory.
__device__ __forceinline__ float sum_over_block(float value, int turn) {
  const unsigned warps = blockDim.x / 32, first = turn * warps;
  value = sum_over_lanes(value, 32);
  if (threadIdx.x % 32 == 0) shared<float>((first + threadIdx.x / 32) * sizeof(float)) = value;
  __syncthreads();
  float sum = 0;
  for (unsigned warp = 0; warp < warps; ++warp) sum += shared<float>((first + warp) * sizeof(float));
  return sum;
}

template <int kType>
__device__ __forceinline__ float dot(const Octet& outputs, const Octet& weights) {
  float values[kOctet], sum = 0;
  widen(outputs, kType, values);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sum += values[i] * __uint_as_float(weights.words[i]);
  return sum;
}

// A thread keeps its first octet in registers, and reads any others twice. With a router, each of a row's blocks
// normalizes it, and the first stores the result.
template <int kType, bool kRouted>
__global__ void __launch_bounds__(kMostThreads) norm_kernel(const __grid_constant__ NibbleNorm norm) {
  follow_previous();
  const unsigned experts = kRouted ? norm.experts : 1;
  const int64_t row = blockIdx.x / experts, expert = blockIdx.x % experts;
  const int64_t first = threadIdx.x * kOctet, step = blockDim.x * kOctet;
  Octet gain, weights = {};
  const auto fetch_constants = [&](int64_t column) {
    const int count = octet_count(norm.width - column);
    gain = fetch(norm.gain, kType, column, count);
    if (kRouted) weights = fetch(norm.router, NIBBLE_F32, expert * norm.width + column, count);
  };
  fetch_constants(first);
  float logit = kRouted && threadIdx.x == 0 ? load(norm.router + int64_t{norm.experts} * norm.width + expert) : 0.0f;
  float sums[kOctet], squares = 0;
  add_up<kType>(norm, row, first, sums);
#pragma unroll
  for (const float sum : sums) squares += sum * sum;
  for (int64_t column = first + step; column < norm.width; column += step) {
    float more[kOctet];
    add_up<kType>(norm, row, column, more);
#pragma unroll
    for (const float sum : more) squares += sum * sum;
  }
  const float factor = 1.0f / sqrtf(sum_over_block(squares, 0) / norm.width + norm.epsilon);

  for (int64_t column = first; column < norm.width; column += step) {
    const int count = octet_count(norm.width - column);
    if (column != first) {
      fetch_constants(column);
      add_up<kType>(norm, row, column, sums);
    }
    float results[kOctet];
    widen(gain, kType, results);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) results[i] *= sums[i] * factor;
    const Octet outputs = narrow(results, kType);
    if (kRouted) logit += dot<kType>(outputs, weights);
    if (expert > 0) continue;
    put(norm.output, kType, row * norm.width + column, outputs, count);
    if (norm.sum) put(norm.sum, kType, row * norm.width + column, narrow(sums, kType), count);
  }
  if (kRouted) {
    const float total[kOctet] = {sum_over_block(logit, 1)};
    if (threadIdx.x == 0) put(norm.logits, kType, blockIdx.x, narrow(total, kType), 1);
  }
}

}  // namespace normalizing

cudaError_t launch_norm(const NibbleNorm& norm, const Target& target) {
  using namespace normalizing;
  const int warps = norm.width < kMostThreads * kOctet ? ceil_div(norm.width, 32 * kOctet) : kMostThreads / 32;
  return with_type(norm.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const int threads = warps * 32, bytes = 2 * warps * sizeof(float);
    return norm.router ? launch<norm_kernel<kType, true>>(target, norm.rows * norm.experts, threads, bytes, norm)
                       : launch<norm_kernel<kType, false>>(target, norm.rows, threads, bytes, norm);
  });
}

}  // namespace nibble
