// What the sampler's first launch leaves in the scratch, and how a block adds up its threads' findings.
#pragma once

#include "sample_tally.cuh"

namespace nibble::sampling {

constexpr int kMaxWarps = 16;
// Shared memory starts with a tally for each warp.
constexpr int kWarpTallyBytes = kMaxWarps * sizeof(Tally);

__host__ __device__ inline int chunks_of(const NibbleSample& sample) {
  return ceil_div(sample.vocabulary, NIBBLE_SAMPLE_CHUNK);
}

// Of a chunk.
struct Summary {
  float best_logit;
  float logit_weight;  // relative to the best logit's; NaN if anything is not finite
  float best_score;
  Tally tally;  // relative to the best score, and without a count

  static __device__ __forceinline__ Summary read(const NibbleSample& sample, int ask, int chunk) {
    const uint4 *const from = place(sample, ask, chunk), low = load(from), high = load(from + 1);
    const Tally tally{0, __uint_as_float(high.x), __uint_as_float(high.y), static_cast<int>(high.z)};
    return {__uint_as_float(low.x), __uint_as_float(low.y), __uint_as_float(low.z), tally};
  }

  __device__ __forceinline__ void write(const NibbleSample& sample, int ask, int chunk) const {
    uint4* const to = place(sample, ask, chunk);
    store(to, uint4{__float_as_uint(best_logit), __float_as_uint(logit_weight), __float_as_uint(best_score), 0});
    store(to + 1,
          uint4{__float_as_uint(tally.weight), __float_as_uint(tally.lead), static_cast<uint32_t>(tally.winner), 0});
  }

 private:
  static __device__ __forceinline__ uint4* place(const NibbleSample& sample, int ask, int chunk) {
    static_assert(NIBBLE_SUMMARY_BYTES == 2 * sizeof(uint4));
    return static_cast<uint4*>(sample.summaries) + 2 * (int64_t{ask} * chunks_of(sample) + chunk);
  }
};

__device__ __forceinline__ Tally over_block(Tally own) {
  own = own.over_lanes();
  __syncthreads();
  const unsigned lane = threadIdx.x % 32;
  if (lane == 0) shared<Tally>(threadIdx.x / 32 * sizeof(Tally)) = own;
  __syncthreads();
  return (lane < blockDim.x / 32 ? shared<Tally>(lane * sizeof(Tally)) : Tally{}).over_lanes();
}

// The same for one value, of which `over_lanes` finds the sum or the largest. `none` changes neither.
template <class OverLanes>
__device__ __forceinline__ float over_block(float own, float none, OverLanes over_lanes) {
  own = over_lanes(own);
  __syncthreads();
  const unsigned lane = threadIdx.x % 32;
  if (lane == 0) shared<float>(threadIdx.x / 32 * sizeof(float)) = own;
  __syncthreads();
  return over_lanes(lane < blockDim.x / 32 ? shared<float>(lane * sizeof(float)) : none);
}

__device__ __forceinline__ float sum_over_block(float own) {
  return over_block(own, 0.0f, [](float value) { return sum_over_lanes(value, 32); });
}

__device__ __forceinline__ float largest_over_block(float own) {
  return over_block(own, -INFINITY, [](float value) { return largest_over_lanes(value); });
}

}  // namespace nibble::sampling
