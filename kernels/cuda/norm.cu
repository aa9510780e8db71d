// RMS normalization of a residual sum. A block takes a row; with a router, one logit of a row.
#include "decoder.cuh"
#include "octet.cuh"

namespace nibble {
namespace normalizing {

constexpr int kMostWarps = 16;

// Where a row starts in the input and in the skip.
struct Row {
  int64_t input;
  int64_t skip;
};

// Zero past the row's end.
template <int kType>
__device__ __forceinline__ void add_up(const NibbleNorm& norm, const Row& row, int64_t column, float (&sums)[kOctet]) {
  const int count = octet_count(norm.width - column);
  const Octet input = fetch(norm.input, kType, row.input + column, count);
  const Octet skip = norm.skip ? fetch(norm.skip, kType, row.skip + column, count) : Octet{};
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

// Sums both parts over the block.
__device__ __forceinline__ float2 sum_over_block(float2 own) {
  own = {sum_over_lanes(own.x, 32), sum_over_lanes(own.y, 32)};
  if (threadIdx.x % 32 == 0) shared<float2>(threadIdx.x / 32 * sizeof(float2)) = own;
  __syncthreads();
  const unsigned warp = threadIdx.x % kMostWarps;
  const float2 part = warp < blockDim.x / 32 ? shared<float2>(warp * sizeof(float2)) : float2{0, 0};
  return {sum_over_lanes(part.x, kMostWarps), sum_over_lanes(part.y, kMostWarps)};
}

// A thread keeps its first octet in registers, and reads any others twice. With a router, each of a row's blocks finds
// the norm and one logit in the same pass, and the first stores the row.
template <int kType, bool kRouted>
__global__ void __launch_bounds__(kMostWarps * 32) norm_kernel(const __grid_constant__ NibbleNorm norm) {
  const unsigned experts = kRouted ? norm.experts : 1, index = blockIdx.x / experts, expert = blockIdx.x % experts;
  const Row row{int64_t{index} * norm.width,
                norm.skip ? int64_t{index % static_cast<unsigned>(norm.skip_rows)} * norm.width : 0};
  const int64_t first = threadIdx.x * kOctet, step = blockDim.x * kOctet, weights_at = int64_t{expert} * norm.width;
  const int64_t logit_bias = int64_t{norm.experts} * norm.width + expert;
  const float share = 1.0f / norm.width;
  // A layer's weights have pushed these out of the cache since their last use.
  if (first < norm.width) {
    prefetch(norm.gain, kType, first);
    prefetch(norm.bias, kType, first);
    if (kRouted) prefetch(norm.router, NIBBLE_F32, weights_at + first);
    if (kRouted && first == 0) prefetch(norm.router, NIBBLE_F32, logit_bias);
  }
  follow_previous();

  // Of the squares, and of the logit's terms before they are normalized.
  float2 totals{0, 0};
  const auto take_in = [&](int64_t column, float (&sums)[kOctet], Octet& gain) {
    const int count = octet_count(norm.width - column);
    gain = fetch(norm.gain, kType, column, count);
    const Octet weights = kRouted ? fetch(norm.router, NIBBLE_F32, weights_at + column, count) : Octet{};
    add_up<kType>(norm, row, column, sums);
    float gains[kOctet];
    widen(gain, kType, gains);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      totals.x += sums[i] * sums[i];
      if (kRouted) totals.y += sums[i] * gains[i] * __uint_as_float(weights.words[i]);
    }
  };
  const float bias = kRouted && threadIdx.x == 0 ? load(norm.router + logit_bias) : 0.0f;
  float sums[kOctet];
  Octet gain;
  take_in(first, sums, gain);
  for (int64_t column = first + step; column < norm.width; column += step) {
    float other_sums[kOctet];
    Octet other_gain;
    take_in(column, other_sums, other_gain);
  }
  totals = sum_over_block(totals);
  const float factor = rsqrtf(totals.x * share + norm.epsilon);
  if (kRouted && threadIdx.x == 0) {
    const float logit[kOctet] = {totals.y * factor + bias};
    put(norm.logits, kType, blockIdx.x, narrow(logit, kType), 1);
  }
  if (expert > 0) return;

  for (int64_t column = first; column < norm.width; column += step) {
    const int count = octet_count(norm.width - column);
    if (column != first) take_in(column, sums, gain);
    float results[kOctet];
    widen(gain, kType, results);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) results[i] *= sums[i] * factor;
    put(norm.output, kType, row.input + column, narrow(results, kType), count);
    if (norm.sum) put(norm.sum, kType, row.input + column, narrow(sums, kType), count);
  }
}

}  // namespace normalizing

cudaError_t launch_norm(const NibbleNorm& norm, const Target& target) {
  using namespace normalizing;
  const int warps = norm.width < kMostWarps * 32 * kOctet ? ceil_div(norm.width, 32 * kOctet) : kMostWarps;
  return with_type(norm.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const int threads = warps * 32, bytes = warps * sizeof(float2);
    return norm.router ? launch<norm_kernel<kType, true>>(target, norm.rows * norm.experts, threads, bytes, norm)
                       : launch<norm_kernel<kType, false>>(target, norm.rows, threads, bytes, norm);
  });
}

}  // namespace nibble
