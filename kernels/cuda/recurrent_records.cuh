// Makes the records of all chunks at once. A block takes one chunk, for some heads that share their queries and keys.
#pragma once

#include "recurrent_chunk.cuh"

namespace nibble {
namespace chunking {

// After the keys and the queries, shared memory has a row of floats for each: its products with the keys, then itself.
template <int kType>
struct Products {
  static constexpr int kAt = 2 * Keys<kType>::kBytes, kPitch = (kTokens + 4) * 4, kEnd = kAt + 2 * kTokens * kPitch;
  static constexpr int kSquares = kTokens;

  static __device__ __forceinline__ int at(int row, int column) { return kAt + row * kPitch + column * 4; }
  static __device__ __forceinline__ float& of(int row, int column) { return shared<float>(at(row, column)); }

  static __device__ __forceinline__ void load_operand(uint32_t (&words)[4], int row_at) {
    load_matrices(words, row_at);
    if constexpr (kType == NIBBLE_F32) {
#pragma unroll
      for (uint32_t& word : words) word = to_tf32(__uint_as_float(word));
    }
  }

  // Each warp makes 16 rows.
  static __device__ __forceinline__ void make() {
    constexpr int kKeyPitch = Keys<kType>::kPitch;
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16, g = lane / 4, t = lane % 4;
    float sums[kTokenTiles][4] = {}, squares[2][4] = {};
#pragma unroll 4
    for (int depth = 0; depth < kMaxKeySize * bytes_of(kType); depth += 32) {
      uint32_t left[4], low[4], high[4];
      load_operand(left, (first + lane % 16) * kKeyPitch + depth + lane / 16 * 16);
      load_operand(low, lane * kKeyPitch + depth), load_operand(high, lane * kKeyPitch + depth + 16);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) multiply_add<kType>(sums[tile], left, low[tile], high[tile]);
#pragma unroll
      for (int half = 0; half < 2; ++half) multiply_add<kType>(squares[half], left, left[half], left[2 + half]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + 8 * half + g;
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        shared<float2>(at(row, tile * kTileSide + 2 * t)) = {sums[tile][2 * half], sums[tile][2 * half + 1]};
      }
      if (t == g / 2) of(row, kSquares) = g % 2 ? squares[half][2 * half + 1] : squares[half][2 * half];
    }
  }
};

// A stronger decay leaves as little of the state, but would cost the running sum of logarithms its precision.
constexpr float kStrongestDecay = -64;

// A warp makes one head's record. Each lane has a token, and that token's column of the triangles.
template <int kType>
__device__ __forceinline__ void make_record(const NibbleRecurrence& r, int head, int64_t first, int count,
                                            float* record) {
  using P = Products<kType>;
  const int lane = threadIdx.x % 32;
  const Gates gates(r, head);
  const int64_t own = first + min(lane, count - 1);
  const auto bits = [&](const NibbleByToken& array, int column) {
    return array.data ? fetch_one(array.data, r.gate_type, own * array.stride + column) : 0;
  };
  const uint32_t decay_bits = bits(r.decay, head), rate_bits = bits(r.rate, r.shares_rate ? 0 : head);
  const float rate = lane < count ? gates.rate(rate_bits) : 0.0f;
  const float skip = r.skips ? load_float(r.skips, kType, head) : 0.0f;
  float level = lane < count ? gates.log2_decay(decay_bits) : 0.0f;
  if (level < kStrongestDecay) level = kStrongestDecay;
#pragma unroll
  for (int distance = 1; distance < kTokens; distance *= 2) {
    const float earlier = __shfl_sync(kAllLanes, level, max(lane - distance, 0));
    if (lane >= distance) level += earlier;
  }
  const float to_key = key_factor(r, P::of(lane, P::kSquares)), last = __shfl_sync(kAllLanes, level, kTokens - 1);
  const float to_query = query_factor(r, P::of(kTokens + lane, P::kSquares));
  const float to_state = r.corrects ? to_key : to_key * rate;
  store(record + kRecall + lane, power_of_two(level) * to_key);
  store(record + kRead + lane, power_of_two(level) * to_query);
  store(record + kWrite + lane, power_of_two(last - level) * to_state);
  store(record + kTotal + lane, power_of_two(last));

  // `mix` inverts 1 + rate * K K^T below the diagonal. The decays factor out of that inverse.
  float solved[kTokens];
#pragma unroll
  for (int row = 0; row < kTokens; ++row) {
    const float gap = __shfl_sync(kAllLanes, level, row) - level;
    const float decay = lane <= row ? power_of_two(gap) : 0.0f;
    const bool is_kept = lane / kTileSide <= row / kTileSide;
    float* const entry =
        record + tile_at(row / kTileSide, lane / kTileSide) + row % kTileSide * kTileSide + lane % kTileSide;
    const auto keep = [&](int part, float value) { store(reinterpret_cast<uint32_t*>(entry + part), to_tf32(value)); };
    const float attend = P::of(kTokens + row, lane) * __shfl_sync(kAllLanes, to_query, row) * to_state * decay;
    if (is_kept) keep(kAttend, lane == row ? attend + skip : attend);
    if (!r.corrects) continue;
    float sums[2] = {};
#pragma unroll
    for (int before = 0; before < row; before += 4) {
      const float4 four = shared<float4>(P::at(row, before));
      const float products[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (before + i < row) sums[i % 2] += products[i] * solved[before + i];
      }
    }
    const float factor = __shfl_sync(kAllLanes, to_key, row);
    const float inverse = (lane == row) - __shfl_sync(kAllLanes, rate, row) * (factor * (sums[0] + sums[1]));
    solved[row] = factor * inverse;
    if (is_kept) keep(kMix, inverse * decay * rate);
  }
}

// A block's heads are the `sharers` from a multiple of that on.
template <int kType>
__global__ void __launch_bounds__(kThreads) record_kernel(const __grid_constant__ NibbleRecurrence r, int sharers) {
  const int groups = r.heads / sharers, first_head = blockIdx.x % groups * sharers;
  // With packed sequences, the previous launch has gone token by token.
  const Chunk chunk = Chunk::at(r, blockIdx.x / groups);
  const int64_t first = chunk.sequence.first_row + chunk.start;
  const int count = chunk.tokens;
  follow_previous();
  if (chunk.sequence.tokens <= 1) return;
  start_keys<kType>(0, r, first_head, first, count);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  Products<kType>::make();
  __syncthreads();
  if (const int warp = threadIdx.x / 32; warp < sharers) {
    const int64_t index = int64_t{blockIdx.x / groups} * r.heads + first_head + warp;
    make_record<kType>(r, first_head + warp, first, count, r.records + index * kRecordFloats);
  }
}

}  // namespace chunking
}  // namespace nibble
