// RMS normalization of a residual sum. A block takes a row; with a router, one logit of a row.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace normalizing {

constexpr int kMaxWarps = 16;

// Where a row starts in the input and in the skip.
struct Row {
  int64_t input;
  int64_t skip;
};

// Zero past the row's end.
template <int kType>
__device__ __forceinline__ void add_up(const NibbleNorm& norm, const Row& row, int64_t column,
                                       float (&sums)[kVecSize]) {
  const int count = vec_count(norm.width - column);
  const Vec input = fetch(norm.input, kType, row.input + column, count);
  const Vec skip = norm.skip ? fetch(norm.skip, kType, row.skip + column, count) : Vec{};
  const Vec bias = norm.bias ? fetch(norm.bias, kType, column, count) : Vec{};
  float skips[kVecSize], biases[kVecSize];
  widen(input, kType, sums);
  widen(skip, kType, skips);
  widen(bias, kType, biases);
  const float skip_scale = norm.skip ? norm.skip_scale : 0.0f;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    sums[i] = i < count ? fmaf(sums[i], norm.input_scale, skips[i] * skip_scale) + biases[i] : 0.0f;
  }
}

// Sums both parts over the block.
__device__ __forceinline__ float2 sum_over_block(float2 own) {
  own = {sum_over_lanes(own.x, 32), sum_over_lanes(own.y, 32)};
  if (threadIdx.x % 32 == 0) shared<float2>(threadIdx.x / 32 * sizeof(float2)) = own;
  __syncthreads();
  const unsigned warp = threadIdx.x % kMaxWarps;
  const float2 part = warp < blockDim.x / 32 ? shared<float2>(warp * sizeof(float2)) : float2{0, 0};
  return {sum_over_lanes(part.x, kMaxWarps), sum_over_lanes(part.y, kMaxWarps)};
}

// A thread keeps its first vector in registers, and reads any others twice. With a router, each of a row's blocks finds
// the norm and one logit in the same pass, and the first stores the row.
template <int kType, bool kRouted>
__global__ void __launch_bounds__(kMaxWarps * 32) norm_kernel(const __grid_constant__ NibbleNorm norm) {
  const unsigned experts = kRouted ? norm.experts : 1, index = blockIdx.x / experts, expert = blockIdx.x % experts;
  const Row row{int64_t{index} * norm.width,
                norm.skip ? int64_t{index % static_cast<unsigned>(norm.skip_rows)} * norm.width : 0};
  const int64_t first = threadIdx.x * kVecSize, step = blockDim.x * kVecSize, weights_at = int64_t{expert} * norm.width;
  const int64_t logit_bias = int64_t{norm.experts} * norm.width + expert;
  const float share = 1.0f / norm.width;
  if (norm.precedes_layer) release_next();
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
  const auto take_in = [&](int64_t column, float (&sums)[kVecSize], Vec& gain) {
    const int count = vec_count(norm.width - column);
    gain = fetch(norm.gain, kType, column, count);
    const Vec weights = kRouted ? fetch(norm.router, NIBBLE_F32, weights_at + column, count) : Vec{};
    add_up<kType>(norm, row, column, sums);
    float gains[kVecSize];
    widen(gain, kType, gains);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      totals.x += sums[i] * sums[i];
      if (kRouted) totals.y += sums[i] * gains[i] * __uint_as_float(weights.words[i]);
    }
  };
  const float bias = kRouted && threadIdx.x == 0 ? load(norm.router + logit_bias) : 0.0f;
  float sums[kVecSize];
  Vec gain;
  take_in(first, sums, gain);
  for (int64_t column = first + step; column < norm.width; column += step) {
    float other_sums[kVecSize];
    Vec other_gain;
    take_in(column, other_sums, other_gain);
  }
  totals = sum_over_block(totals);
  const float factor = rsqrtf(totals.x * share + norm.epsilon);
  if (kRouted && threadIdx.x == 0) {
    const float logit[kVecSize] = {totals.y * factor + bias};
    put(norm.logits, kType, blockIdx.x, narrow(logit, kType), 1);
  }
  if (expert > 0) return;

  for (int64_t column = first; column < norm.width; column += step) {
    const int count = vec_count(norm.width - column);
    if (column != first) take_in(column, sums, gain);
    float results[kVecSize];
    widen(gain, kType, results);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) results[i] *= sums[i] * factor;
    put(norm.output, kType, row.input + column, narrow(results, kType), count);
    if (norm.sum) put(norm.sum, kType, row.input + column, narrow(sums, kType), count);
  }
}

}  // namespace normalizing

cudaError_t launch_norm(const NibbleNorm& norm, const Target& target) {
  using namespace normalizing;
  const int warps = norm.width < kMaxWarps * 32 * kVecSize ? ceil_div(norm.width, 32 * kVecSize) : kMaxWarps;
  return with_type(norm.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const int threads = warps * 32, bytes = warps * sizeof(float2);
    return norm.router ? launch<norm_kernel<kType, true>>(target, norm.rows * norm.experts, threads, bytes, norm)
                       : launch<norm_kernel<kType, false>>(target, norm.rows, threads, bytes, norm);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(norm, NibbleNorm, "normalizing rows")
