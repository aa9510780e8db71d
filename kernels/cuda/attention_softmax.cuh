// Softmax in parts: each part of the context gives a weighted sum of values, and those are merged in order.
#pragma once

#include "attention_tiles.cuh"

namespace nibble::attending {

// Scores are kept as exponents of 2.
constexpr float kLog2E = 1.4426950408889634f;
// The largest score of a part without keys. It is finite, so that differences are never NaN.
constexpr float kNoScore = -3.0e38f;

// A vector of one query's result. Weights are relative to that of the largest score.
struct Partial {
  float sums[kVecSize] = {};
  float largest = kNoScore;
  float weight = 0;

  Partial() = default;

  // From memory, where a head's sums are followed by the other two.
  __device__ __forceinline__ Partial(const uint4& low, const uint4& high, const float2& rest)
      : largest(rest.x), weight(rest.y) {
    widen({{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}, NIBBLE_F32, sums);
  }

  // Likewise, to shared memory.
  __device__ __forceinline__ void keep(int at) const {
    const Vec vec = narrow(sums, NIBBLE_F32);
    shared<uint4>(at) = {vec.words[0], vec.words[1], vec.words[2], vec.words[3]};
    shared<uint4>(at + 16) = {vec.words[4], vec.words[5], vec.words[6], vec.words[7]};
    shared<float2>(at + 32) = {largest, weight};
  }

  // That of the lane whose number differs by the bits of `distance`.
  __device__ __forceinline__ Partial of_lane(int distance) const {
    Partial other;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) other.sums[i] = __shfl_xor_sync(kAllLanes, sums[i], distance);
    other.largest = __shfl_xor_sync(kAllLanes, largest, distance);
    other.weight = __shfl_xor_sync(kAllLanes, weight, distance);
    return other;
  }

  __device__ __forceinline__ void merge(const Partial& other) {
    const float merged = fmaxf(largest, other.largest);
    const float mine = power_of_two(largest - merged), theirs = power_of_two(other.largest - merged);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) sums[i] = sums[i] * mine + other.sums[i] * theirs;
    weight = weight * mine + other.weight * theirs;
    largest = merged;
  }
};

// The keys of each split of a tile's context. Until all splits are used it is cut alike whatever the capacity, which
// their number follows.
__device__ __forceinline__ int keys_per_split(const NibbleAttention& a, const Visible& context, int tile_keys) {
  const unsigned keys = context.end - context.first;
  if (a.splits == 1 || keys <= static_cast<unsigned>(a.split_keys)) return max(keys, 1u);
  const int splits = min(static_cast<int>(ceil_div(keys, a.split_keys)), a.splits);
  return ceil_div(ceil_div(keys, tile_keys), splits) * tile_keys;
}

// Where a query's results lie among the partial ones.
__device__ __forceinline__ int partial_query(const NibbleAttention& a, Scope scope, const Sequence& sequence, int token,
                                             int head) {
  return (scope == Scope::kSingles ? sequence.index : sequence.first + token) * a.heads + head;
}

__device__ __forceinline__ float* partial_of(const NibbleAttention& a, int query, int split) {
  return a.partials + (query * a.splits + split) * (a.head_dim + NIBBLE_PARTIAL_EXTRA);
}

// `score` is the head's sink, or 0 where there are none.
__device__ __forceinline__ Partial sink_of(const NibbleAttention& a, float score) {
  Partial sink;
  if (a.sinks || a.smooth) sink.largest = score * kLog2E, sink.weight = 1;
  return sink;
}

// Where a head's gates start. A `token` counts through those of all sequences.
__device__ __forceinline__ int64_t gates_of(const NibbleAttention& a, int64_t token, int head) {
  return token * a.gate_stride + int64_t{head} * a.head_dim;
}

// Likewise for its output.
__device__ __forceinline__ int64_t output_of(const NibbleAttention& a, int64_t token, int head) {
  return (token * a.heads + head) * a.value_dim;
}

__device__ __forceinline__ void apply_gates(const Vec& vec, int type, float (&values)[kVecSize]) {
  float gates[kVecSize];
  widen(vec, type, gates);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    const float root = rsqrtf(1 + power_of_two(-kLog2E * gates[i]));  // One instruction, where a division is many.
    values[i] *= root * root;
  }
}

// Zeros where the launch has none.
template <int kType>
__device__ __forceinline__ Vec fetch_gates(const NibbleAttention& a, int64_t index) {
  if (!a.gate) return {};
  return a.is_aligned ? fetch_vec<kType>(a.gate, index) : fetch_vec<kType, false>(a.gate, index);
}

template <int kType>
__device__ __forceinline__ void write_output(const NibbleAttention& a, int64_t index, Partial whole, const Vec& gates) {
  const float factor = whole.weight == 0 ? 0.0f : 1.0f / whole.weight;
#pragma unroll
  for (float& sum : whole.sums) sum *= factor;
  if (a.gate) apply_gates(gates, kType, whole.sums);
  put(a.output, kType, index, narrow(whole.sums, kType));
}

// Merges the splits of tiles whose keys came `tile_keys` at a time. A tile with one split has its output already.
cudaError_t launch_merge(const NibbleAttention& a, const Tiles& tiles, int tile_keys, const Target& target);

}  // namespace nibble::attending
