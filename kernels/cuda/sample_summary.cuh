// What the sampler's launches leave for each other in the scratch, and how a block adds up its threads' findings.
#pragma once

#include "sample_tally.cuh"

namespace nibble::sampling {

constexpr int kMaxWarps = 32;
// Shared memory starts with a tally for each warp.
constexpr int kWarpTallyBytes = kMaxWarps * sizeof(Tally);

// A chunk's scratch is five vectors. Only a row's first chunk has an outcome.
enum Part { kSummary = 0, kBeforeWinner = 2, kOutcome = 3 };

__device__ __forceinline__ uint4* place_of(const NibbleSample& sample, int row, int chunk, Part part) {
  static_assert(NIBBLE_SUMMARY_BYTES == 5 * sizeof(uint4));
  const int64_t index = int64_t{row} * ceil_div(sample.vocabulary, NIBBLE_SAMPLE_CHUNK) + chunk;
  return static_cast<uint4*>(sample.summaries) + 5 * index + part;
}

__device__ __forceinline__ Tally read_tally(const uint4* from) {
  const uint4 bits = load(from);
  return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), static_cast<int>(bits.w)};
}

__device__ __forceinline__ void write_tally(uint4* to, const Tally& tally) {
  store(to, uint4{__float_as_uint(tally.count), __float_as_uint(tally.weight), __float_as_uint(tally.lead),
                  static_cast<uint32_t>(tally.winner)});
}

// Of a chunk or, as its outcome, of a whole row.
struct Summary {
  float best_logit;
  float logit_weight;  // relative to the best logit's; NaN if anything is not finite
  float best_score;
  Tally tally;  // relative to the best score

  static __device__ __forceinline__ Summary read(const uint4* from) {
    const uint4 bits = load(from);
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), read_tally(from + 1)};
  }

  __device__ __forceinline__ void write(uint4* to) const {
    store(to, uint4{__float_as_uint(best_logit), __float_as_uint(logit_weight), __float_as_uint(best_score), 0});
    write_tally(to + 1, tally);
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
